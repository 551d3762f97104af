# @package _global_
# A U-Net for boxes, which have no fine edges to learn.
defaults:
  - override /model: unet

model:
  flip_average: true
  network:
    name: resnet18.tv_in1k
    decoder: [128, 64, 32]
data:
  batch_size: 16
optim:
  lr: 1e-3
augment:
  min_area: 0.6
  max_area: 1.15
  max_aspect: 1.3
default_epochs: 3
trainer:
  min_samples: 27000 # 30 epochs of 900 images
