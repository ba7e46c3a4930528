# GSVD-MUSIC with the noise SCM of the low-energy frames, then an MVDR beamformer per talker. No trainable parameters.
model:
  localizer: {name: music, decomposition: gsvd, threshold: 0.3}
  extractors: [localization_masks, souden_mvdr]
  recognizer: pretrained
