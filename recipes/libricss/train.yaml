# `any_array`, adapted to simulated LibriCSS conditions: loudspeakers around a table in a quiet meeting room.
# LibriCSS has no training set, so data.train is mono speech only. Learning rates and step counts are not tuned.
init: any_array
data:
  batch_seconds: 30 # Per device.
  scenes:
    {array: libricss, talkers: [1, 2, 2], rt60: [0.15, 0.6], distance: [0.3, 4], height: [-0.3, 0.7], min_gap: 12,
     overlap: [0, 1], snr: [12, 35], colouring: 3}
model:
  recognizer: {name: pretrained, lora: 8}
stages:
  localizer: {lr: 0.0001}
  extractors: {lr: 0.0003}
  recognizer: {lr: 0.0003}
trainer: {max_steps: 12000, val_check_interval: 1000}
