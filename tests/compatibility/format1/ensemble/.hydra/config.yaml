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
  name: sgd
  lr: 0.03
  weight_decay: 0.05
  schedule: one_cycle
  head_lr_factor: 2
  layer_decay: 1.0
  balance_classes: true
  average_weights: false
data:
  root: null
  size: 64
  early_size: null
  batch_size: 8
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
  min_area: 0.7
  max_area: 1.0
  max_aspect: 1.15
  flip: true
  rotation: 10.0
  brightness: 0.1
  contrast: 0.1
  gamma: 0.0
  sharpness: 0.0
  noise: 0.0
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  max_epochs: 40
callbacks:
  monitor: val/auroc
  patience: 40
  extra: {}
features: null
model:
  name: ensemble
  task: classify
  standardise: true
  flip_average: true
  network:
    _target_: pneumo.models.ensemble.Ensemble
    names:
    - test_efficientnet
    - test_efficientnet_gn
    pretrained: false
    frozen: false
