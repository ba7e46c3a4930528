# A small any-array model from scratch, on the shipped synthetic speech.
data:
  train: ../../data_prep/quickstart/train.csv
  valid: ../../data_prep/quickstart/valid.csv
  test: ../../data_prep/quickstart/test.csv
  batch_seconds: 14
  test_count: 300
  scenes: {talkers: [1, 2, 2, 2, 2, 3], min_turn: 1.3, speeds: [0.9, 1.0, 1.1], rt60: [0, 0.55], snr: [8, 35]}
  test_scenes: {talkers: 2, speeds: 1.0, rt60: [0.2, 0.5], distance: [1, 2.5], min_gap: 20, snr: [10, 20], hiss: [30, 45]}
model:
  localizer: any_array
  extractors: [mask_network, souden_mvdr, post_filter]
  recognizer: {name: conformer, width: 96, layers: 2, expansion: 2, mels: 48, dropout: 0}
tokens: {kind: bpe, size: 200}
optimizer: {lr: 0.004}
trainer: {max_steps: 800, val_check_interval: 200}
