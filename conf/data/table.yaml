# @package _global_
data:
  _target_: runner.data.table
  path: ???
  target: ???
  drop: []
  keep: []
  decimal: null
  version: 2
trainer:
  max_epochs: 20
  batch_size: 64
  test_fraction: 0.1
suited_lr:
  adamw: 0.003
