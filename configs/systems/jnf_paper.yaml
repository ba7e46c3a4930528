# jnf at about its paper's scale, for a GPU. The sizes are not tuned.
base: jnf
model:
  extractors: [{name: jnf, frequency_width: 256, time_width: 128, fold: 1}]
