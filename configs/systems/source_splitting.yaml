# D-ASR's localizer and beamformer, with DOA labels and the circular earth mover's distance loss.
data:
  scenes: {talkers: 2}
model:
  localizer: {name: steered_phase_cnn, counts: false}
  extractors: [localization_masks, souden_mvdr]
loss: {emd: 1, doa: 0, activity: 0, mask: 0, signal: 0}
