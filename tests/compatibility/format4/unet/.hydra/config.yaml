format: 4
seed: 0
test: true
folds: null
threads: 1
threshold: sensitivity
finding_threshold: null
target_sensitivity: 0.95
calibrate: true
prevalence: 0.5
false_alarms: 0.06
default_epochs: null
min_epoch_size: null
resume: null
rerun: null
init: null
lungs: null
trust: []
report:
  images: false
data:
  columns:
    path: null
    label: null
    patient: null
    split: null
    site: null
    view: null
    sex: null
    age: null
    finding: null
    mask: null
    x: null
    y: null
    width: null
    height: null
    xmax: null
    ymax: null
  labels: {}
  label: null
  findings: []
  images: null
  positive: null
  patient_pattern: null
  patient_ids: null
  laterals: drop
  uncertain: drop
  other_findings: negative
  subgroups: []
  readers: []
  root: null
  source:
    _target_: null
  demo:
    patients: 40
    seed: 0
    masks: lungs
    sites: 1
  download: null
  sites: {}
  split: patients
  balance_views: true
  test_site: null
  split_from: null
  size: 64
  crop: none
  early_size: null
  batch_size: 8
  split_seed: 0
  val_share: 0.2
  test_share: 0.2
  train_share: 1.0
  fold: 0
  skip_unreadable: false
model:
  name: unet
  task: segment
  standardise: true
  flip_average: false
  network:
    _target_: pneumo.models.unet.UNet
    name: test_efficientnet
    pretrained: false
    match_statistics: true
    decoder:
    - 8
    - 8
    - 8
  estimator: null
  params: null
features: null
task:
  _target_: null
loss:
  _target_: null
optim:
  _target_: null
  name: adamw
  lr: 0.002
  weight_decay: 0.05
  schedule: one_cycle
  scheduler:
    _target_: null
    interval: null
    monitor: null
  head_lr_factor: null
  layer_decay: 1.0
  balance_classes: true
  average_weights: true
augment:
  _target_: null
  min_area: 0.45
  max_area: 1.3
  max_aspect: 1.6
  flip: true
  rotation: 15.0
  brightness: 0.3
  contrast: 0.3
  gamma: 0.6
  sharpness: 1.0
  noise: 0.03
  local_contrast: 0.0
  uneven_light: 0.0
  glare: 0.0
  edges: 0.4
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: auto
  max_epochs: 6
  min_samples: 0
callbacks:
  monitor: val/dice
  mode: null
  patience: 20
  extra: {}
logger:
  _target_: null
debug:
  _target_: null
  images: null
  overfit: false
  profiler: false
