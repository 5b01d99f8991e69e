# @package _global_
data:
  _target_: spirals.data
  points: 1000
  noise: 0.2
trainer:
  test_fraction: 0.1
suited_lr:
  adamw: 0.05
