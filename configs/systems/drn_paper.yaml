# drn at about its paper's scale, for a GPU. The sizes are not tuned.
base: drn
model:
  extractors: [{name: drn, width: 512, layers: 3}]
