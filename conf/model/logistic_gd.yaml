# @package _global_
defaults: [_classical, _self_]

model:
  name: logistic_gd
  estimator: gradient_logistic
  params: # a list is searched; a single value is pinned
    learning_rate: [0.01, 0.03, 0.1, 0.3, 1]
    C: 1
    tol: 1e-4
    max_iter: 1000
