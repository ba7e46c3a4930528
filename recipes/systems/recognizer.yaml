# The initial recognizer of every front end, trained on single talkers at one microphone.
data:
  batch_seconds: 24
  scenes: {array: null, mics: 1, talkers: 1, rt60: [0, 0.3], distance: [0.3, 1.5], snr: [5, 35]}
  test_scenes: {talkers: 1}
model: {localizer: null, extractors: []}
loss: {signal: 0}
optimizer: {lr: 0.006}
