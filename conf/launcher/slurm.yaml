# @package _global_
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  mode: MULTIRUN
  launcher:
    timeout_min: 120
    max_num_timeout: 10 # requeues after a timeout; the job resumes from its last checkpoint
    additional_parameters:
      requeue: true # some clusters forbid requeueing unless the job requests it
    cpus_per_task: 4
    mem_gb: 16
    gpus_per_node: null # launcher=slurm_gpu requests one
