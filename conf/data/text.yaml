# @package _global_
data:
  _target_: runner.data.text
  path: ???
  context: 64
  dtype: uint16
trainer:
  max_epochs: 1
  batch_size: 32
  val_fraction: 0.05
  test_fraction: 0.05
suited_lr:
  adamw: 0.005
