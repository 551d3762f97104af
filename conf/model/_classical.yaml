# @package _global_
model:
  task: classical

default_epochs: 15 # of the autoencoder, where features=autoencoder trains one
