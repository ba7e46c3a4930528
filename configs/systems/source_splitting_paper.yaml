# source_splitting at about its paper's scale, for a GPU. The sizes are not tuned.
base: source_splitting
model:
  filters: [wpe]
  localizer: {name: phase_cnn, counts: false, points: 360, channels: 64, width: 512, stride: 1, high: 8000}
