# `spatial_vad` alone. It trains without WPE, which would take half of a step's time.
data: {batch_seconds: 18}
model: {localizer: spatial_vad}
loss: {vad: 1}
optimizer: {cooldown: 0.6}
trainer: {max_steps: 1300, val_check_interval: 250}
