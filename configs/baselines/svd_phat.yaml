# SVD-PHAT, then an MVDR beamformer per talker. No trainable parameters.
model:
  localizer: svd_phat
  extractors: [localization_masks, souden_mvdr]
  recognizer: pretrained
