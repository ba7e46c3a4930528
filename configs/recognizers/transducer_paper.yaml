# transducer at about its paper's scale, for a GPU. The sizes are not tuned.
base: transducer
model:
  recognizer: {width: 256, layers: 16, kernel: 31, expansion: 4, mels: 80, channels: 256, dropout: 0.1,
    heads: [{name: transducer, width: 640, predictor: lstm}, ctc]}
tokens: {kind: unigram, size: 1024}
