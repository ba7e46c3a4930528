# CDUNet-style: a causal U-Net on three steered beams, steered by the any-array localizer.
model:
  localizer: any_array
  extractors: [cdunet]
loss: {signal: 0.3}
