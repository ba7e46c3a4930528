# Capon's spectrum, then an MVDR beamformer per talker. No trainable parameters.
model:
  localizer: capon
  extractors: [localization_masks, souden_mvdr]
  recognizer: pretrained
