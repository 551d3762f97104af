# @package _global_
defaults:
  - override /augment: none
  - override /model: cnn2

calibrate: false
threshold: 0.5
data:
  crop: none
model:
  standardise: false
optim:
  name: adam
  lr: 1e-3
  weight_decay: 0.0
  schedule: constant
  balance_classes: false
  average_weights: false
callbacks:
  patience: 5
trainer:
  min_samples: 0
