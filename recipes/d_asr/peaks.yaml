# The any-array localizer's second run. After Souden's MVDR, the text likelihood identifies wrong DOA peaks.
seed: 1
model:
  extractors: [{name: localization_masks, sharpness: 16}, souden_mvdr]
loss: {choice: 0.5}
schedule:
  choice: {0: 1}
optimizer: {lr: 0.001}
