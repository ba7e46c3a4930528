# `any_array`, adapted to CHiME-6: a Kinect across a noisy kitchen or living room.
# Learning rates and step counts are not tuned on the corpus.
init: any_array
data:
  batch_seconds: 30 # Per device.
  simulated_first: 4000 # Batches of matched simulation only. After them, every second batch is recorded.
  scenes:
    {array: kinect, talkers: [1, 2, 2, 3], rt60: [0.3, 0.9], distance: [1, 4], height: [-0.4, 0.9], min_gap: 10,
     overlap: [0.2, 1], level: [-6, 6], snr: [0, 20], colouring: 3, position_error: 0.002}
model:
  recognizer: {name: pretrained, lora: 8}
stages:
  localizer: {lr: 0.0001}
  extractors: {lr: 0.0003}
  recognizer: {lr: 0.0003}
trainer:
  max_steps: 12000
  val_check_interval: 1000
  limit_val_batches: 200 # A seeded sample of data.valid, the same at every validation.
