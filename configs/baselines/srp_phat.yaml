# SRP-PHAT, then an MVDR beamformer per talker. No trainable parameters.
model:
  localizer: srp_phat
  extractors: [localization_masks, souden_mvdr]
  recognizer: pretrained
