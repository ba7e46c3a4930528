# Assigns each band to the talker whose cancellation reduces its energy most. No trainable parameters.
model:
  localizer: srp_phat
  extractors: [equalization_cancellation]
  recognizer: pretrained
