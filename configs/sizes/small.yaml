# All stages in about a million parameters, for a CPU and about an hour of speech. Add data.train.
data:
  batch_seconds: 24
  scenes: {talkers: [0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3], speeds: [0.9, 1.0, 1.1]}
  test_scenes: {talkers: 2, speeds: 1}
model:
  localizer: any_array
  extractors: [mask_network, souden_mvdr, post_filter]
  recognizer: {name: conformer, width: 96, layers: 4, expansion: 3, mels: 48}
optimizer: {lr: 0.003, weight_decay: 0.05}
trainer: {max_steps: 4000}
