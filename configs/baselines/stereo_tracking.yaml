# Tracked talkers in stereo, with a total latency of 24 ms. Stack it on a config that has data.
data:
  scenes: {mics: 2, aperture: [0.14, 0.2], shapes: line} # Or an HRTF, as data.scenes.array.
model:
  stft: {size: 256, hop: 128}
  localizer: {name: accdoa, block: 1}
  extractors: [interaural_mask, stereo]
  recognizer: null
loss: {accdoa: 1, doa: 0, activity: 0, signal: 0} # The targets are single-channel, so they supervise only the masks.
