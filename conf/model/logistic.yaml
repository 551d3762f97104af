# @package _global_
defaults: [_classical, _self_]

model:
  name: logistic
  estimator: logistic
  params: # a list is searched; a single value is pinned
    C: [0.001, 0.01, 0.1, 1, 10, 100]
    tol: 1e-4
    max_iter: 1000
