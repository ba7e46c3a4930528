# SRP-PHAT under a learned mask, trained on DOA and activity labels, then an MVDR beamformer per talker.
model:
  localizer: masked_srp
  extractors: [localization_masks, souden_mvdr]
loss: {mask: 0, signal: 0}
optimizer: {lr: 0.01}
