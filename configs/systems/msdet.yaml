# MSDET-style: separation and DOA heads on one network.
model:
  localizer: {name: cross_band, talkers: 3, separates: true}
  extractors: [own_masks]
loss: {doa: 0.3, signal: 0.3}
