# A learned mask on the interaural time and level differences. Stack it on a config that has data.
data:
  scenes: {mics: 2, aperture: [0.04, 0.2], shapes: line} # Or an HRTF, as data.scenes.array.
model:
  localizer: any_array
  extractors: [interaural_mask]
loss: {signal: 0.3}
