# @package _global_
model:
  name: ${model.network.name}
  task: classify
  standardise: true
  flip_average: false # true scores each image together with its mirror image
  network:
    _target_: pneumo.models.pretrained.TimmNetwork
    name: ???
    pretrained: true
    frozen: false # true trains only the last layer
    frozen_stages: 0 # freeze this many of the first stages; a ResNet's stem counts as one
    match_statistics: true # scale the input as in the network's pretraining
    local_normalisation: false # true normalizes the local mean and contrast first
    depth: null # keep only this many of a Vision Transformer's blocks, or of a ResNet's four layers
    options: {} # for timm.create_model

data:
  size: 160
default_epochs: 10
