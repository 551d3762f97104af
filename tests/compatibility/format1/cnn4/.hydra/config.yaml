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
  lr: 0.005
  weight_decay: 0.05
  schedule: one_cycle
  head_lr_factor: null
  layer_decay: 1.0
  balance_classes: true
  average_weights: true
data:
  root: null
  size: 81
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
  precision: 32-true
  max_epochs: 10
callbacks:
  monitor: val/loss
  patience: 20
  extra: {}
features: null
model:
  name: cnn4
  task: classify
  standardise: true
  network:
    _target_: pneumo.models.cnn.Cnn4
    blocks: 4
    width: 2
    hidden:
    - 8
    - 4
    activation: relu
