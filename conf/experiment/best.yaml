# @package _global_
defaults:
  - override /model: evidence

target_sensitivity: 0.93
finding_threshold: f1 # that sensitivity would flag most images for a rare finding
data:
  size: 192
  early_size: 128
augment:
  min_area: 0.5
  glare: 0.15
default_epochs: 9
callbacks:
  monitor: val/auroc
