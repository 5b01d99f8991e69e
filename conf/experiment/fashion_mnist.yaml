# @package _global_
defaults:
  - override /data: fashion_mnist
  - override /model: cnn

trainer:
  max_epochs: 3
