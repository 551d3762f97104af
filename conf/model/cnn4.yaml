# @package _global_
model:
  name: cnn4
  task: classify
  standardise: true
  network:
    _target_: pneumo.models.cnn.Cnn4
    blocks: 4
    width: 64
    hidden: [512, 128]
    activation: relu

data:
  size: 240
  batch_size: 16
optim:
  lr: 6e-4
default_epochs: 12
