# The localizer alone, on stationary and moving talkers, with wider scene ranges than AN4's.
data:
  batch_seconds: 20
  scenes:
    talkers: [0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 3]
    mics: [3, 8]
    distance: [0.7, 3]
    rt60: [0, 0.7]
    snr: [5, 30]
    hiss: [30, 60]
    overlap: [0.3, 1]
    colouring: 3
    walking: 0.45
    speeds: 1
model: {extractors: [], recognizer: null}
loss: {signal: 0}
optimizer: {lr: 0.004}
trainer: {max_steps: 1800, val_check_interval: 300}
