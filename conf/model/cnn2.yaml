# @package _global_
model:
  name: cnn2
  task: classify
  standardise: true # each image to zero mean and unit variance
  network:
    _target_: pneumo.models.cnn.Cnn2
    blocks: 2
    width: 32
    hidden: [512]
    activation: relu # relu, leaky_relu or elu

data:
  size: 64
optim:
  lr: 2e-3
default_epochs: 45
