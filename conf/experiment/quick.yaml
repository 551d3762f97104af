# @package _global_
defaults:
  - override /model: evidence_fast

target_sensitivity: 0.93
data:
  size: 112
  early_size: 80
default_epochs: 4
callbacks:
  monitor: val/auroc
