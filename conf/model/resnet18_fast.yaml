# @package _global_
# ResNet-18 without the last of its four layers, which holds three quarters of the weights, and with the first one frozen.
defaults: [resnet18, _self_]

model:
  network:
    depth: 3
    frozen_stages: 2
optim:
  lr: 1e-3
