# The scenes of every run. run.py adds the paths.
data:
  valid_count: 48
  test_count: 60
  scenes:
    mics: [2, 8]
    aperture: [0.04, 0.3]
    shapes: [ring, ring, centred_ring, centred_ring, line, line, flat, solid]
    gain_mismatch: 2
    position_error: 0.001
    room_length: [3.5, 10]
    room_width: [3, 8]
    room_height: [2.4, 4]
    rt60: [0, 1]
    talkers: [0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3]
    distance: [0.3, 4]
    height: [-0.4, 1]
    min_gap: 15
    level: [-4, 4]
    overlap: [0.3, 1]
    colouring: 3
    early: 0.03
    snr: [2, 30]
    hiss: [28, 60]
  test_scenes: {talkers: [1, 2, 2, 3], colouring: 0, early: 0.05}
model:
  stft: {size: 1024, hop: 256}
loss: {signal: 0.1}
