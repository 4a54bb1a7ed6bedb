# BSDRD's loss weights (Eq. 9). Under Adam only their ratios matter.
base:
  arch: bsdrd
space:
  model.lambda1: {log_uniform: [0.1, 10]}
  model.lambda2: {log_uniform: [0.02, 5]}
  model.lambda3: {log_uniform: [0.02, 5]}
# Without --data: a narrow teacher, whose students learn the generated parts in seconds.
demo:
  model.teacher: mobilenetv3_small_100.lamb_in1k
  image.size: 192
  train: {steps: 200, batch_size: 4}
  augment: {flip: false, min_area: 1}
  optim: {lr: 0.02, betas: [0.8, 0.95]}
