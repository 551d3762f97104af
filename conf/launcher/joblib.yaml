# @package _global_
defaults:
  - override /hydra/launcher: joblib

hydra:
  mode: MULTIRUN
  launcher:
    n_jobs: 2 # joblib divides the CPU cores among the jobs, but all use the same GPU
    batch_size: 1
