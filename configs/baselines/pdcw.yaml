# Phase-difference channel weighting, for interfering talkers in low reverberation. No trainable parameters.
model:
  stft: {size: 512, hop: 128}
  localizer: srp_phat
  extractors: [{name: pdcw, reach: 15}] # For talkers 30° apart. Increase it for a larger separation.
  recognizer: pretrained
