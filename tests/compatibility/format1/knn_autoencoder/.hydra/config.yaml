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
  head_lr_factor: null
  layer_decay: 1.0
  balance_classes: true
  average_weights: true
data:
  root: null
  size: 16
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
  max_epochs: 3
callbacks:
  monitor: val/loss
  patience: 20
  extra: {}
features:
  training:
    model:
      name: autoencoder
      task: reconstruct
      network:
        _target_: pneumo.models.autoencoder.Autoencoder
        hidden:
        - 8
        latent: 4
    data:
      size: 256
      batch_size: 64
    optim:
      lr: 0.001
      weight_decay: 0.0
      average_weights: false
    trainer:
      max_epochs: 15
  name: autoencoder
  size: 256
  run: null
model:
  task: classical
  name: knn
  estimator: knn
  params:
    n_neighbors:
    - 5
    - 10
    - 15
    - 20
    - 25
    - 30
    - 35
    - 40
    - 45
    - 50
    - 55
    - 60
    - 65
    - 70
    - 75
    - 80
    - 85
    - 90
    - 95
    - 100
    - 105
    - 110
    - 115
    - 120
    - 125
    - 130
    - 135
    - 140
    - 145
    - 150
    - 155
    - 160
    - 165
    - 170
    - 175
    - 180
    - 185
    - 190
    - 195
    - 200
