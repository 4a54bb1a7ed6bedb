# BSDRD's Table 4 and Fig. 9. Trial 001 is the full model.
base:
  arch: bsdrd
  model.gate_loss: paper
include:
  - {model.structural: true, model.asff: false, model.detail: false} # the baseline, with RD4AD's bottleneck
  - {model.structural: true, model.asff: true, model.detail: false} # ASFF in the baseline
  - {model.structural: false, model.detail: true} # the detail student alone
# The variants (D) to (H) switch the detail student's modules. The text does not list them, so all combinations run.
space:
  model.dfcs: [false, true]
  model.mbf: [false, true]
  model.freqcc: [false, true]
seeds: 3
finalists: 0
evaluate: all
