# A Wiener gain from the coherent-to-diffuse ratio, after a delay-and-sum beamformer. No trainable parameters.
model:
  stft: {size: 1024, hop: 256}
  localizer: srp_phat
  extractors: [cdr]
  recognizer: pretrained
