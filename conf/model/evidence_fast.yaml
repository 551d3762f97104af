# @package _global_
defaults: [evidence, _self_]

model:
  network:
    local_normalisation: false
optim:
  lr: 7e-4
