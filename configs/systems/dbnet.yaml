# DBnet-style: DOAs steer beamformers and a post-mask, and the signal loss alone trains them.
# For transcripts, load a recognizer with stages.recognizer.init.
data:
  scenes: {talkers: 2}
model:
  localizer: {name: any_array, talkers: 2, counts: false, width: 24, layers: 2}
  extractors: [lcmv, recurrent_mask]
loss: {doa: 0, activity: 0, mask: 0, signal: 0.3, ctc: 0, transducer: 0, attention: 0}
