# A randomly initialized front end, followed by the recognizer of the shipped an4 model. Add data.train.
# There is no data.test, so runs are scored on held-out training speakers, which may be used to choose defaults.
data:
  batch_seconds: 8
  valid_count: 4
  test_count: 100
  scenes: {talkers: 2, mics: [4, 6], rt60: [0.15, 0.5], snr: [10, 25], hiss: [30, 45]}
model:
  localizer: {name: any_array, talkers: 2, counts: false}
  extractors: [mask_network, souden_mvdr, post_filter]
stages:
  recognizer: {init: an4, lr: 0.0005}
optimizer: {lr: 0.004}
gradients: 25
trainer: {max_steps: 200, val_check_interval: 200}
