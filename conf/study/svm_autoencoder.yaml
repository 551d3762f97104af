# @package _global_
defaults:
  - override /features: autoencoder
  - override /model: svm
