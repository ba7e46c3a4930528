# The shipped extractors, steered in the near field at one talker 15 to 45 cm in front of CHiME-4's tablet.
# Learning rates and step counts are not tuned on the corpus.
loss: {doa: 0, activity: 0}
data:
  batch_seconds: 30 # Per device.
  simulated_first: 4000 # Batches of matched simulation only. After them, every second batch is recorded.
  scenes:
    {array: chime4, talkers: 1, rt60: [0, 0.4], distance: [0, 0.25], height: [0.15, 0.45], snr: [-2, 15],
     gain_mismatch: 3, colouring: 3}
model:
  filters: [{name: wpe, taps: 3, iterations: 1, floor: 0.05, guided_taps: 6, caution: 0.7}]
  localizer: near_field
  recognizer: {name: pretrained, lora: 8}
stages:
  extractors: {init: any_array, lr: 0.0003}
  recognizer: {lr: 0.0003}
trainer: {max_steps: 12000, val_check_interval: 1000}
