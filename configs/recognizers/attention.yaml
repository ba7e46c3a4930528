# A Conformer with an attention decoder and label smoothing, and an auxiliary CTC head.
model:
  recognizer: {name: conformer, heads: [{name: attention, layers: 1, dropout: 0}, ctc]}
loss: {attention: 0.7, ctc: 0.3}
