# The scenes of every run. run.py adds the paths. Test scenes have two fully overlapping talkers.
data:
  batch_seconds: 20
  valid_count: 100
  test_count: 500
  scenes:
    talkers: [0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3]
    aperture: [0.05, 0.2]
    height: [-0.1, 0.9]
    rt60: [0.15, 0.55]
    snr: [8, 25]
    hiss: [30, 45]
    min_turn: [0, 3]
    speeds: [0.88, 0.94, 1.0, 1.06, 1.12]
  test_scenes:
    talkers: 2
    aperture: [0.06, 0.2]
    height: [-0.1, 0.7]
    rt60: [0.2, 0.5]
    distance: [1, 2.5]
    min_gap: 20
    snr: [10, 20]
    min_turn: 0
    speeds: 1
loss: {signal: 0.1}
