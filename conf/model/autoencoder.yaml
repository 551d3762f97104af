# @package _global_
model:
  name: autoencoder
  task: reconstruct
  network:
    _target_: pneumo.models.autoencoder.Autoencoder
    hidden: [384]
    latent: 256

data:
  size: 256
  batch_size: 64
optim:
  lr: 1e-3
  weight_decay: 0.0
  average_weights: false
  balance_classes: false
default_epochs: 15
