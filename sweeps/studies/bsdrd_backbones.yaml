# BSDRD's Table 5 and Fig. 10: the teachers that its text names.
base:
  arch: bsdrd
  model.gate_loss: paper
space:
  model.teacher: [resnet18.tv_in1k, resnet101.tv_in1k, wide_resnet50_2.tv_in1k]
seeds: 3
finalists: 0
evaluate: all
