# bidirectional at about its paper's scale, for a GPU. The sizes are not tuned.
base: bidirectional
model:
  localizer: {points: 360, width: 96, layers: 4, fold: 1}
  extractors: [{name: spatialnet, width: 96, layers: 8, fold: 1}]
