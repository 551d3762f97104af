# @package _global_
# One SLURM job for each run, with a GPU. A job without a GPU fails instead of training on the CPU.
defaults:
  - slurm
  - _self_

trainer:
  accelerator: gpu

hydra:
  launcher:
    gpus_per_node: 1
