# JNF-style: a joint non-linear filter over frequency and time, steered by the any-array localizer.
model:
  localizer: any_array
  extractors: [jnf]
loss: {signal: 0.3}
