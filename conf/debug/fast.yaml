# @package _global_
# Every stage of a run, on a few images.
test: false
debug:
  images: 64
trainer:
  max_epochs: 1
