defaults:
  - /model@training: autoencoder
  - _self_

name: autoencoder
size: 256
run: null # a finished run of model=autoencoder; without one, `training` is run, once per sweep
