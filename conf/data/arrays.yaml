# @package _global_
data:
  _target_: runner.data.arrays
  path: ???
  tokens: null
  pixels: null
trainer:
  max_epochs: 20
  batch_size: 64
suited_lr:
  adamw: 0.003
