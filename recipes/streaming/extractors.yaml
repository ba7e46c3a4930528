# The extractors alone, at oracle DOAs.
data:
  batch_seconds: 10
  scenes: {talkers: [1, 2, 2, 2, 2, 2], mics: [4, 7], walking: 0.15, overlap: [0.6, 1]}
model: {localizer: null, recognizer: null}
optimizer: {lr: 0.004}
trainer: {max_steps: 500, val_check_interval: 500}
