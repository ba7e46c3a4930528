# The extractors alone, at oracle DOAs.
data:
  batch_seconds: 12
  scenes: {talkers: [1, 2, 2, 2, 2, 2, 3]}
model:
  filters: [{name: wpe, taps: 4, iterations: 2, floor: 0.05}]
  extractors:
    - {name: mask_network, width: 32, layers: 3, stride: 2}
    - mixture_model
    - souden_mvdr
    - {name: detailed_post_filter, width: 48, layers: 5, stride: 2}
loss: {mask: 1, signal: 0.1, spectrum: 0.1}
optimizer: {lr: 0.003}
trainer: {max_steps: 3000, val_check_interval: 500}
