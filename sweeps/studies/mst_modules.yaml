# MST's Table 5, and SCA alone. With both off, the model is MMR.
base:
  arch: mst
space:
  model.mprb: {grid: [true, false]}
  model.sca: {grid: [true, false]}
