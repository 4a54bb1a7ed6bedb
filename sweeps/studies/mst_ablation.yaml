# MST's Table 5: the baseline MMR with its simple FPN, then MPRB instead, then SCA too, which is trial 001.
base:
  arch: mst
  data.val_fraction: 0 # the paper trains on every training image
include:
  - {model.mprb: false, model.sca: false}
  - {model.mprb: true, model.sca: false}
seeds: 3
finalists: 0
evaluate: all
