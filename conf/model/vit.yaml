# @package _global_
# The first four blocks of DINOv2-small. On Kermany's set, later blocks gave a linear classifier no better features.
defaults:
  - timm
  - _self_
  - override /augment: light # a short fine-tuning underfits with `robust`

model:
  name: vit
  network:
    name: vit_small_patch14_dinov2.lvd142m
    depth: 4
    options:
      dynamic_img_size: true
      global_pool: avg # in early blocks, the class token has little information
      fc_norm: false # keeps the pretrained normalization before the pooling

data:
  size: 112
  batch_size: 16
optim:
  lr: 1.5e-5
  head_lr_factor: 600
default_epochs: 5
