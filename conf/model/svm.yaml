# @package _global_
defaults: [_classical, _self_]

model:
  name: svm
  estimator: svm
  params: # a list is searched; a single value is pinned
    kernel: [rbf, poly]
    C: [1, 10, 100, 1000]
    degree: 2
    coef0: 1
    gamma: scale
    tol: 1e-5
