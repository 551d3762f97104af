# @package _global_
# A sweep over conf/study/: four classical models on two feature sets, cnn2 and cnn4.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      study: glob(*)
