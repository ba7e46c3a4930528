# GCC-PHAT, then an MVDR beam per talker. It has nothing to train.
model:
  localizer: gcc_phat
  extractors: [localization_masks, souden_mvdr]
  recognizer: pretrained
