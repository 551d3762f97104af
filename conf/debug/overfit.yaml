# @package _global_
# Repeat one batch, without augmentation: train/loss should fall toward 0.
test: false
debug:
  overfit: true
optim:
  average_weights: false
trainer:
  max_epochs: 160
callbacks:
  monitor: train/loss
  patience: 160
