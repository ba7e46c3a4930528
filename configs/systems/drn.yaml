# DRN-style: causal and recurrent, in the time domain, steered by the any-array localizer.
model:
  localizer: any_array
  extractors: [drn]
loss: {signal: 0.3}
