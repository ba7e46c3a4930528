# The small budget of the learned localizers in LOCALIZERS.md. localizers.py adds the paths and the steps.
data:
  batch_seconds: 16
  valid_count: 24
  test_count: 24
  scenes: {mics: [3, 7], talkers: [0, 1, 1, 1, 2, 2, 2, 2, 3, 3], rt60: [0, 0.7], snr: [5, 30]}
model:
  extractors: []
trainer: {val_check_interval: 1000}
