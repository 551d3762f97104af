# @package _global_
defaults:
  - cnn2_reference
  - _self_
  - override /augment: light
  - override /model: cnn4

default_epochs: 10
