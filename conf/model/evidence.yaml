# @package _global_
# ResNet-18, with a logit for each patch. The patch logits in the lungs are pooled into the image's, and are its heatmap.
defaults: [resnet18, _self_]

model:
  name: evidence
  network:
    _target_: pneumo.models.lung_evidence.EvidenceNetwork
    depth: 3 # the last stage's patches would be too coarse
    frozen_stages: 1
    local_normalisation: true
optim:
  lr: 3e-4
