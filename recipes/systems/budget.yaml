# The budget of every system, on the quick start's speech: two talkers at one array, and the same step count.
data:
  batch_seconds: 8
  valid_count: 16
  test_count: 100
  scenes: {array: ring6, talkers: 2, rt60: [0.15, 0.4], snr: [10, 25]}
  test_scenes: {rt60: [0.15, 0.4]}
optimizer: {lr: 0.004}
trainer: {max_steps: 400, val_check_interval: 400}
loss: {signal: 0.1}
