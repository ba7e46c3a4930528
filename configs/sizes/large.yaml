# All stages in about 30 million parameters, with a transducer, for a GPU. Add data.train.
data:
  batch_seconds: 200
  workers: 4
  scenes: {talkers: [0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3], rt60: [0, 0.8], overlap: [0.2, 1]}
  test_scenes: {talkers: 2}
model:
  localizer: {name: any_array, width: 64}
  extractors: [{name: mask_network, width: 48, layers: 5}, souden_mvdr, {name: post_filter, width: 32, layers: 4}]
  recognizer: {name: conformer, width: 288, layers: 14, expansion: 4, kernel: 31, mels: 80, channels: 64, dropout: 0.1,
    heads: [transducer, ctc]}
tokens: {kind: bpe, size: 500}
loss: {transducer: 1, ctc: 0.3}
optimizer: {lr: 0.001}
trainer: {max_steps: 100000, val_check_interval: 2000, log_every_n_steps: 100}
