# The extractors, behind the frozen `spatial_vad`. assemble.py provides the initial weights.
seed: 1
data:
  batch_seconds: 12
  scenes: {talkers: [1, 2, 2, 2, 2, 3, 3, 4], conversation: [3, 9], walking: 0.02}
model:
  filters: [{name: wpe, taps: 3, iterations: 1, floor: 0.05, caution: 0.7}]
stages:
  localizer: {frozen: true}
loss: {vad: 0.001, mask: 1, signal: 0.07, spectrum: 0.1}
optimizer: {lr: 0.002, warmup: 0.03, cooldown: 0.7}
trainer: {max_steps: 640, val_check_interval: 100, log_every_n_steps: 50}
