# A generalized sidelobe canceller that adapts while its target is inactive. No trainable parameters.
model:
  stft: {size: 512, hop: 128}
  localizer: srp_phat
  extractors: [localization_masks, gsc]
  recognizer: pretrained
