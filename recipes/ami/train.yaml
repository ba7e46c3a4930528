# `any_array`, adapted to AMI: an array on the table between the talkers.
# Learning rates and step counts are not tuned on the corpus.
init: any_array
data:
  batch_seconds: 30 # Per device.
  simulated_first: 4000 # Batches of matched simulation only. After them, every second batch is recorded.
  scenes:
    {array: ami, talkers: [1, 1, 2, 2, 3], rt60: [0.3, 0.8], distance: [0.6, 2.5], height: [0.2, 0.9],
     overlap: [0.2, 1], level: [-5, 5], snr: [5, 25], colouring: 3}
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
