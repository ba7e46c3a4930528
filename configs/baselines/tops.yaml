# TOPS, then an MVDR beamformer per talker. No trainable parameters.
model:
  localizer: tops
  extractors: [localization_masks, souden_mvdr]
  recognizer: pretrained
