# DANet-style: an embedding per bin, and masks from each talker's attractor. Stack it on a config that has data.
model:
  localizer: any_array
  extractors: [attractors]
loss: {signal: 0.3}
