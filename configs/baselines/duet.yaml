# DUET's histogram, then an MVDR beamformer per talker. No trainable parameters.
model:
  localizer: duet
  extractors: [localization_masks, souden_mvdr]
  recognizer: pretrained
