# Weights & Biases. `wandb login`, WANDB_ENTITY and WANDB_BASE_URL select the account and the server.
wandb:
  _target_: pneumo.training.trackers.Wandb
  project: ${oc.env:WANDB_PROJECT,pneumo}
  name: null # by default, the swept values, or else the run directory's name
  group: null # by default, the directory name of the sweep or of the cross-validation
  tags: []
  notes: null
  job_type: null
  offline: false # true only writes RUN/wandb, which `wandb sync` uploads later
