# Teachers and encoders for MST. The preset's own pair is always a trial too.
base:
  arch: mst
space:
  model.teacher: {grid: [resnet18.tv_in1k, resnet34.tv_in1k, wide_resnet50_2.tv_in1k]}
  model.encoder:
    grid:
      - vit_tiny_patch16_224.augreg_in21k_ft_in1k
      - vit_small_patch16_224.augreg_in21k_ft_in1k
