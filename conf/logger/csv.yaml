csv:
  _target_: pneumo.training.loggers.Csv
