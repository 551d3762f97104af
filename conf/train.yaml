defaults:
  - _self_
  - data: kermany
  - augment: robust
  - trainer: auto
  - callbacks: default
  - features: pca
  - model: cnn2
  - loss: null
  - logger: tensorboard
  - search: null
  - launcher: null
  - experiment: null # it can select presets only from the groups above it
  - study: null
  - debug: null
  - override hydra/job_logging: none

seed: 0 # of the weights, the batch order and the augmentation; the split has data.split_seed
test: true # false skips the test set
default_epochs: null # a preset's epoch count, which a small training set raises; trainer.max_epochs overrides it
folds: null # 5 cross-validates: every patient is tested once, by a model that has not seen them
threads: auto # CPU threads: auto uses the cores that other programs leave idle, or a fixed count
threshold: sensitivity # sensitivity, f1, youden, or a fixed probability such as 0.5
finding_threshold: null # replaces threshold for each of data.findings after the first
target_sensitivity: 0.95 # on validation, for threshold=sensitivity
calibrate: true # false keeps the model's own probabilities
prevalence: 0.5 # the fraction of positives that probabilities assume, or `validation`
false_alarms: 0.06 # a U-Net drops small masks until this fraction of negative validation images has one
resume: null # a run to continue
rerun: null # a run to repeat, in a new directory
init: null # a run to fine-tune
lungs: null # a U-Net run, for the report's lung checks
trust: [] # modules outside pneumo that the runs named above may import

report:
  images: true # false keeps radiographs out of the report and TensorBoard

# Each _target_ takes a custom class. Add its arguments with a plus, as in +loss.gamma=1.
loss:
  _target_: null # an nn.Module; by default, the task's loss
task:
  _target_: null # a subclass of pneumo.Classify, Segment or Reconstruct
logger:
  _target_: null # any Lightning logger, in addition to those of the config group
debug:
  _target_: null # a Lightning profiler or callback
  images: null # the maximum image count of each split
  overfit: false
  profiler: false

optim:
  _target_: null # any optimizer, instead of `name`
  name: adamw # adamw, adam or sgd
  lr: 1e-3
  weight_decay: 0.05
  schedule: one_cycle # one_cycle, cosine or constant
  scheduler:
    _target_: null # any of torch.optim.lr_scheduler, instead of `schedule`
    interval: null # step or epoch; by default, step for OneCycleLR and CyclicLR, and epoch for all others
    monitor: null # for ReduceLROnPlateau; by default, val/loss
  head_lr_factor: null # a timm network's last layer, which starts at zero, learns this many times as fast
  layer_decay: 1.0 # below 1, each earlier layer of a timm network learns slower by this factor
  balance_classes: true # sample the classes of each site equally often
  average_weights: true # validate and keep an exponential moving average (EMA) of the weights

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${now:%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${now:%f}_sweep
  # The job writes .hydra/ itself, after checking that the directory contains no earlier run.
  output_subdir: null
  job:
    name: train
  hydra_logging:
    formatters:
      simple:
        class: pneumo.cli.terminal.EscapingFormatter
  callbacks:
    guard:
      _target_: pneumo.cli.hydra_app.SweepGuard
  help:
    app_name: pneumo train
    header: "Train a model. Example: model=cnn4 data.size=240; -m sweeps, as in -m seed=0,1,2"
