# Extracts the talkers in an angular region, or silence if there are none. Use it with --direction and --beamwidth.
model:
  localizer: null
  extractors: [spatialnet]
regions: {width: [15, 45], anywhere: 0.2}
loss: {signal: 0, snr: 0.3}
