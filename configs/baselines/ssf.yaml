# SSF onset enhancement against reverberation, then a delay-and-sum beamformer. No trainable parameters.
model:
  stft: {size: 800, hop: 160}
  filters: [ssf]
  localizer: srp_phat
  extractors: [delay_and_sum]
  recognizer: pretrained
