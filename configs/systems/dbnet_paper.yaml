# dbnet at about its paper's scale, for a GPU. The sizes are not tuned.
base: dbnet
model:
  localizer: {name: phase_cnn, counts: false, channels: 64, width: 512, stride: 1, high: 8000}
  extractors: [lcmv, {name: recurrent_mask, width: 1024, layers: 2}]
