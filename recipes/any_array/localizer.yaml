# The localizer alone, on the DOA and activity losses.
data:
  batch_seconds: 24
model:
  filters: [{name: wpe, taps: 3, iterations: 1, floor: 0.05}]
  localizer: {name: any_array, width: 64, elevations: [-25, 0, 25, 50], context: 32, window: 512}
loss: {signal: 0}
optimizer: {lr: 0.003}
trainer: {max_steps: 2600, val_check_interval: 500}
