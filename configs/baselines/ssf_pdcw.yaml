# SSF on each microphone, then PDCW. No trainable parameters.
model:
  stft: {size: 800, hop: 160}
  filters: [ssf]
  localizer: srp_phat
  extractors: [{name: pdcw, reach: 15}] # For talkers 30° apart. Increase it for a larger separation.
  recognizer: pretrained
