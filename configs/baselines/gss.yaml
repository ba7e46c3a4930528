# Guided source separation, for `jointnet evaluate gss` with oracle diarization. No trainable parameters.
model:
  stft: {size: 1024, hop: 256}
  filters: [{name: wpe, taps: 10, caution: 0.7}]
  localizer: null
  extractors: [gss, souden_mvdr]
  recognizer: pretrained
