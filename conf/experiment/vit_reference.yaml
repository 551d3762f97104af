# @package _global_
# The ViT as tutorials train it: on whole images, whose framing then becomes a shortcut feature.
defaults:
  - override /model: vit

calibrate: false
threshold: 0.5
model:
  flip_average: true
data:
  crop: none
  size: 140
augment: # stronger crops and rotations shift the scores of the unaugmented images
  min_area: 0.9
  max_aspect: 1.05
  rotation: 3.0
optim:
  balance_classes: false
