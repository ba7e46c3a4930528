# Normalized MUSIC, then an MVDR beamformer per talker. No trainable parameters.
model:
  localizer: music
  extractors: [localization_masks, souden_mvdr]
  recognizer: pretrained
