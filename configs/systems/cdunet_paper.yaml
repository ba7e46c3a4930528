# cdunet at about its paper's scale, for a GPU. The sizes are not tuned.
base: cdunet
model:
  extractors: [{name: cdunet, channels: [16, 32, 64, 64], width: 128}]
