# The any-array localizer's third run. The LCMP's null must hit the interferer, which separates close DOAs.
seed: 2
data: {batch_seconds: 28}
model:
  extractors: [lcmp]
loss: {choice: 0.5}
schedule:
  choice: {0: 0.2}
optimizer: {lr: 0.001}
trainer: {max_steps: 1000, val_check_interval: 1000}
