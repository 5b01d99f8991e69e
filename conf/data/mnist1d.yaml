# @package _global_
data:
  _target_: runner.data.mnist1d
trainer:
  max_epochs: 40
  batch_size: 100
suited_lr:
  adamw: 0.03
