# @package _global_
# Runs the code path of launcher=slurm locally. It starts all jobs at once.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  mode: MULTIRUN
  launcher:
    timeout_min: 120
