# @package _global_
defaults:
  - override /hydra/sweeper: optuna

test: false

hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 1
    max_failure_rate: 1.0
    sampler:
      seed: 0
    params: # an override such as optim.lr=1e-3 pins one, and 'KEY=interval(A,B)' adds one
      optim.lr: tag(log, interval(1e-4, 1e-2))
      optim.weight_decay: tag(log, interval(1e-3, 0.3))
      augment.min_area: interval(0.05, 0.6)
