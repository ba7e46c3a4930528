# The shipped model: the joint one, with its localizer also trained on scenes of lower RT60 and higher SNR.
seed: 2
data:
  scenes: {rt60: [0, 0.55], snr: [8, 45], hiss: [30, 70]}
stages:
  extractors: {frozen: true}
  recognizer: {frozen: true}
loss: {mask: 0, signal: 0, ctc: 0}
optimizer: {lr: 0.001, cooldown: 0.8}
trainer: {max_steps: 500, val_check_interval: 500}
