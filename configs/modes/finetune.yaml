# Fine-tunes `any_array` on array recordings whose only label is text. Add data.train and data.array.
init: any_array
data:
  batch_seconds: 8 # Per device. Raise it on a GPU.
model:
  recognizer: {name: pretrained, lora: 8} # Parakeet, with LoRA adapters. Without `lora` it stays frozen.
stages:
  localizer: {lr: 0.0001}
  extractors: {lr: 0.0003}
  recognizer: {lr: 0.0003}
optimizer: {warmup: 0.1}
trainer: {max_steps: 1000, val_check_interval: 250, log_every_n_steps: 10}
