# beamwidth at about its paper's scale, for a GPU. The sizes are not tuned.
base: beamwidth
model:
  extractors: [{name: spatialnet, width: 96, layers: 8, fold: 1}]
