# MLflow. MLFLOW_TRACKING_URI selects the store; by default, it is mlflow.db in the working directory.
mlflow:
  _target_: pneumo.training.trackers.Mlflow
  experiment_name: ${oc.env:MLFLOW_EXPERIMENT_NAME,pneumo}
  run_name: null # by default, the swept values, or else the run directory's name
  tags: {} # as in +logger.mlflow.tags.stage=baseline
