seed: 0
test: true
threshold: sensitivity
target_sensitivity: 0.95
resume: null
init: null
lungs: null
report:
  images: true
optim:
  name: adamw
  lr: 0.001
  weight_decay: 0.05
  schedule: one_cycle
  layer_decay: 1.0
  balance_classes: true
  average_weights: true
data:
  root: null
  size: 16
  early_size: null
  batch_size: 32
  positive: null
  patient_pattern: null
  split_seed: 0
  val_share: 0.2
  test_share: 0.2
  train_share: 1.0
  fold: 0
  skip_unreadable: false
  demo:
    patients: 40
    seed: 0
    masks: lungs
augment:
  min_area: 0.08
  max_area: 1.0
  max_aspect: 1.6
  flip: true
  rotation: 10.0
  brightness: 0.3
  contrast: 0.3
  gamma: 0.4
  sharpness: 0.0
  noise: 0.0
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: auto
  max_epochs: 15
callbacks:
  monitor: val/loss
  patience: 20
  extra: {}
features:
  name: pca
  size: 64
  components: 6
model:
  task: classical
  name: logistic
  estimator: logistic
  params:
    C:
    - 0.001
    - 0.01
    - 0.1
    - 1
    - 10
    - 100
    tol: 0.0001
    max_iter: 1000
