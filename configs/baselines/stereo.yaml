# Each talker in stereo, with their interaural cues; the extractors' latency is 16 ms. No trainable parameters.
model:
  stft: {size: 256, hop: 64}
  localizer: srp_phat
  extractors: [gsc, equalization_cancellation, stereo]
  recognizer: pretrained
