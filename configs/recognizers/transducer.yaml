# A Conformer with a transducer head, which decodes, and an auxiliary CTC head.
model:
  recognizer: {name: conformer, heads: [{name: transducer, width: 96}, ctc]}
loss: {transducer: 1, ctc: 0.3}
