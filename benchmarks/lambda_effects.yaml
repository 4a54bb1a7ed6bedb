# Each of BSDRD's loss weights at both ends of the range that lambdas.yaml searches.
base:
  arch: bsdrd
include:
  - {model.lambda1: 0.1}
  - {model.lambda1: 10}
  - {model.lambda2: 0.02}
  - {model.lambda2: 5}
  - {model.lambda3: 0.02}
  - {model.lambda3: 5}
seeds: 3
