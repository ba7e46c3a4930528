# The acoustic set-up of the D-ASR paper: two talkers and a ring of 6 microphones. The recognizer stays frozen.
data:
  batch_seconds: 14
  valid_count: 60
  test_count: 300
  scenes: {array: ring6, talkers: 2, rt60: [0.15, 0.5], distance: [1.5, 3], height: [0, 0.4], snr: [20, 30], min_gap: 10, point_share: 0}
stages:
  recognizer: {frozen: true}
optimizer: {lr: 0.006, cooldown: 0.7}
trainer: {max_steps: 800, val_check_interval: 200}
model:
  filters: [{name: wpe, taps: 4, iterations: 1, floor: 0.03}]
  extractors: [localization_masks, {name: steering_mvdr, loading: 0.0001}] # Its loss has the sharpest minimum.
