# The fraction of patches that MST's encoder does not see in training.
base:
  arch: mst
space:
  model.mask_ratio: {grid: [0, 0.2, 0.4, 0.6, 0.8]}
seeds: 3
