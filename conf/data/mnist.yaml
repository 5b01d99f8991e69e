# @package _global_
data:
  _target_: runner.data.mnist
  path: null
  url: null
trainer:
  max_epochs: 5
  batch_size: 128
suited_lr:
  adamw: 0.005
