# Localizer and extractors alone, on the DOA, activity, mask and signal losses.
model:
  localizer: any_array
  extractors: [mask_network, souden_mvdr, post_filter]
optimizer: {lr: 0.004}
trainer: {max_steps: 1600, val_check_interval: 300}
