# @package _global_
defaults:
  - override /features: pca
  - override /model: svm
