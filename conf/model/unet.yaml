# @package _global_
defaults:
  - override /augment: outline

model:
  name: unet
  task: segment
  standardise: true
  flip_average: false
  network:
    _target_: pneumo.models.unet.UNet
    name: resnet18.a1_in1k
    pretrained: true
    match_statistics: true
    decoder: [128, 64, 32, 16, 16]

data:
  size: 128
  batch_size: 8
optim:
  lr: 2e-3
default_epochs: 30
callbacks:
  monitor: val/dice # the loss plateaus while Dice still improves
