# An IPDnet-style localizer, trained on DOA and activity labels, then an MVDR beamformer per talker.
model:
  localizer: ipdnet
  extractors: [localization_masks, souden_mvdr]
loss: {mask: 0, signal: 0}
optimizer: {lr: 0.01}
