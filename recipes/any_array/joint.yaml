# Localizer and extractors jointly, in two passes.
seed: 1
data:
  batch_seconds: 12
  valid_count: 4
  test_count: 4
  scenes: {talkers: [0, 1, 1, 2, 2, 2, 2, 2, 2, 2, 3, 3]}
model:
  filters: [{name: wpe, taps: 3, iterations: 1, floor: 0.05, guided_taps: 6}]
  passes: 2
loss: {spectrum: 0.1}
optimizer: {lr: 0.0005, cooldown: 0.9}
trainer: {max_steps: 320, val_check_interval: 320}
