# @package _global_
model:
  name: ensemble
  task: classify
  standardise: true
  flip_average: false # true scores each image together with its mirror image
  network:
    _target_: pneumo.models.ensemble.Ensemble
    names: [resnet18.tv_in1k, efficientnet_b0.ra_in1k] # any timm networks
    pretrained: true
    frozen: false # true trains only the last layers
    frozen_stages: 0
    match_statistics: true

data:
  size: 160
optim:
  lr: 8e-4
  head_lr_factor: 6
default_epochs: 10
