# msdet at about its paper's scale, for a GPU. The sizes are not tuned.
base: msdet
model:
  localizer: {points: 360, width: 96, layers: 8, fold: 1}
