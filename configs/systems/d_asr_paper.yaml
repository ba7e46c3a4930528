# d_asr at about its paper's scale, for a GPU. The sizes are not tuned.
base: d_asr
model:
  filters: [wpe]
  localizer: {name: phase_cnn, counts: false, channels: 64, width: 512, stride: 1, high: 8000}
loss: {uniform: 0.01}
schedule:
  choice: {0: 0}
