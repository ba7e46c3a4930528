# The extractors are also trained on frozen Parakeet's CTC loss. The signal losses remain as a regularizer.
seed: 2
data:
  batch_seconds: 7
  valid_count: 2
  test_count: 2
  scenes: {talkers: [2, 2, 2, 2, 1], rt60: [0.2, 0.9], snr: [0, 18], hiss: [28, 45], overlap: [0.8, 1]}
model:
  filters: [{name: wpe, taps: 3, iterations: 1, floor: 0.05, guided_taps: 6, caution: 0.7}]
  recognizer: pretrained
stages:
  localizer: {frozen: true}
loss: {doa: 0.001, activity: 0, mask: 0.3, signal: 0.03, spectrum: 0.03, ctc: 1}
optimizer: {lr: 0.0002, warmup: 0.1, cooldown: 0.8}
trainer: {max_steps: 80, val_check_interval: 80, log_every_n_steps: 10}
