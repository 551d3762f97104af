# @package _global_
defaults: [timm, _self_]

model:
  name: densenet121
  network:
    name: densenet121.ra_in1k
optim:
  lr: 7e-4
  head_lr_factor: 10
default_epochs: 6
