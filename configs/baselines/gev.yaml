# The GEV beamformer, on cACGMM masks. No trainable parameters.
model:
  stft: {size: 1024, hop: 256}
  localizer: srp_phat
  extractors: [localization_masks, {name: mixture_model, steps: 5}, gev]
  recognizer: pretrained
