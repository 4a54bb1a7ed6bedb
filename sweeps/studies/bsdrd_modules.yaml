# BSDRD's ablation: the full model, each student alone, and each module left out.
# Trial 001 has the default gate, `balanced`; the trial with `paper` has Eq. 8 as written.
base:
  arch: bsdrd
include:
  - {model.detail: false, model.asff: false}
  - {model.detail: false}
  - {model.structural: false}
  - {model.asff: false}
  - {model.dfcs: false}
  - {model.mbf: false}
  - {model.freqcc: false}
  - {model.gate_loss: paper}
  - {model.gate_loss: balanced}
