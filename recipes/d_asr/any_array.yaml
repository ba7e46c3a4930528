# The any-array localizer instead of the phase CNN, randomly initialized.
model:
  localizer: {name: any_array, talkers: 2, counts: false, width: 24, layers: 2}
loss: {choice: 0.5}
schedule:
  choice: {0.3: 0, 0.45: 1}
optimizer: {lr: 0.0015}
trainer: {max_steps: 700, val_check_interval: 175}
