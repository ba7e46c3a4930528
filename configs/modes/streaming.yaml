# All stages, causal, for `jointnet stream`: tracked DOAs, a recursive MVDR and a chunked transducer.
model:
  localizer: accdoa
  extractors: [{name: mask_network, causal: true}, recursive_mvdr, {name: post_filter, causal: true}]
  recognizer: {name: conformer, chunk: 4, heads: [{name: transducer, width: 128, fast_emit: 0.01}, ctc]}
loss: {accdoa: 1, doa: 0, activity: 0, ctc: 0.3}
