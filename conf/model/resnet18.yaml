# @package _global_
defaults: [timm, _self_]

model:
  name: resnet18
  network:
    name: resnet18.tv_in1k
optim:
  lr: 5e-4
  head_lr_factor: 10
