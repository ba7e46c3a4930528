# The extractors and the recognizer jointly, with the localizer frozen.
seed: 1
data:
  batch_seconds: 12
  scenes: {talkers: [1, 2, 2, 2, 2, 2], mics: [4, 7], walking: 0.1, overlap: [0.6, 1]}
model:
  recognizer: {name: conformer, width: 96, layers: 4, expansion: 3, mels: 48, augment: {frequency_width: 5, time_masks_per_second: 1, time_width: 6}}
stages:
  localizer: {frozen: true}
  recognizer: {lr: 0.0007}
loss: {mask: 0.5, signal: 0.05}
optimizer: {lr: 0.0015, cooldown: 0.8, weight_decay: 0.05}
trainer: {max_steps: 800, val_check_interval: 400}
