# JointNet-style: a DOA block steers an enhancement block, whose streams feed a second DOA block.
model:
  localizer: {name: cross_band, talkers: 3, layers: 1, refines: true}
  extractors: [spatialnet]
  passes: 2
