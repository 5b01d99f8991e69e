# @package _global_
# Images, with averaged weights and smoothed labels.
defaults:
  - override /data: fashion_mnist
  - override /model: cnn
  - override /scheduler: constant

task:
  label_smoothing: 0.1
trainer:
  max_epochs: 3
  ema: 0.99
  eval_every: 1ep
compare:
  metric: val/acc
