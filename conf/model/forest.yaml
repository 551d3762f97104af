# @package _global_
defaults: [_classical, _self_]

model:
  name: forest
  estimator: forest
  params: # a list is searched; a single value is pinned
    max_depth: [4, 8, 16, 32]
    n_estimators: 200
    max_features: sqrt
