# Deep clustering: an embedding per bin, clustered by k-means initialized from the DOAs. Stack it on a config that has data.
model:
  localizer: any_array
  extractors: [deep_clustering]
loss: {clustering: 10, mask: 0, signal: 0}
