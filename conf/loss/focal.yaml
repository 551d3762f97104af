_target_: pneumo.modules.losses.Focal
gamma: 2.0 # 0 is plain cross-entropy
