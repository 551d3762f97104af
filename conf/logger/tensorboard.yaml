tensorboard:
  _target_: pneumo.training.loggers.TensorBoard
