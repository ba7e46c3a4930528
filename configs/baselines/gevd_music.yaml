# GEVD-MUSIC with a diffuse-field noise SCM, then an MVDR beamformer per talker. No trainable parameters.
model:
  localizer: {name: music, decomposition: gevd, noise: diffuse, threshold: 0.3}
  extractors: [localization_masks, souden_mvdr]
  recognizer: pretrained
