# D-ASR-style: the recognition loss alone trains the localizer. Load a recognizer with stages.recognizer.init.
data:
  scenes: {talkers: 2}
model:
  localizer: {name: steered_phase_cnn, counts: false}
  extractors: [localization_masks, souden_mvdr] # Or steering_mvdr; or lcmp alone.
loss: {doa: 0, activity: 0, mask: 0, signal: 0, choice: 0.5}
schedule:
  choice: {0.3: 0, 0.4: 1} # Enabled earlier, it would reinforce DOA peaks that are still wrong.
