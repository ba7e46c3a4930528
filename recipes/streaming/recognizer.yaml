# The recognizer alone, on one talker at one microphone.
data:
  scenes: {talkers: 1, mics: 1, rt60: [0, 0.35], distance: [0.2, 1.5], snr: [8, 45], hiss: [30, 70]}
  test_scenes: {talkers: 1}
  batch_seconds: 48
model:
  localizer: null
  extractors: []
  recognizer: {name: conformer, width: 96, layers: 4, expansion: 3, mels: 48, augment: {frequency_width: 7, time_masks_per_second: 1.5, time_width: 8}}
tokens: {kind: bpe, size: 400}
loss: {signal: 0, ctc: 0.5}
optimizer: {lr: 0.003, weight_decay: 0.1}
trainer: {max_steps: 2600, val_check_interval: 650}
