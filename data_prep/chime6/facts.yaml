array: kinect
devices: [U01, U02, U03, U04, U05, U06]
parts:
  train: [S03, S04, S05, S06, S07, S08, S12, S13, S16, S17, S18, S19, S20, S22, S23, S24]
  dev: [S02, S09]
  eval: [S01, S21]
eval_in_edition_7: [S19, S20]
never_released: [S01_U03, S05_U03, S05_U04, S09_U05, S22_U03]
track_2_starts: {S02: 75, S09: 64, S21: 59} # Seconds, from the UEM file of Kaldi's CHiME-6 track 2 recipe.
