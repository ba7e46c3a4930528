# attention at about its paper's scale, for a GPU. The sizes are not tuned.
base: attention
model:
  recognizer: {width: 256, layers: 12, kernel: 31, expansion: 8, mels: 80, channels: 256, dropout: 0.1,
    heads: [{name: attention, width: 256, layers: 6}, ctc]}
tokens: {kind: unigram, size: 5000}
