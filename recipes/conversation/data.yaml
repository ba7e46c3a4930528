# Excerpts of simulated conversations, for every run. run.py adds the paths.
data:
  valid_count: 24
  test_count: 24
  scenes:
    conversation: [2, 10]
    speaker_balance: 0.6
    talkers: [0, 1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4]
    speeds: [0.9, 1.0, 1.1]
    mics: [1, 8]
    aperture: [0.04, 0.25]
    shapes: [ring, ring, centred_ring, line, flat, solid, scattered]
    gain_mismatch: 4
    room_length: [3.5, 10]
    room_width: [3, 8]
    room_height: [2.4, 4]
    rt60: [0, 0.85]
    distance: [0.1, 3.2]
    height: [-0.3, 0.9]
    min_gap: 3
    level: [-5, 5]
    walking: 0.06
    pace: [0.2, 1]
    colouring: 2.5
    early: 0.03
    snr: [-1, 32]
    hiss: [26, 60]
    hum: 0.08
    narrowband: 0.05
  test_scenes: {talkers: [1, 2, 2, 3, 4], speeds: 1, colouring: 0}
model:
  stft: {size: 1024, hop: 256}
loss: {doa: 0, activity: 0}
optimizer: {lr: 0.003, weight_decay: 0.03, warmup: 0.02}
trainer: {log_every_n_steps: 100, limit_val_batches: 0}
