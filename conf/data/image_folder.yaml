# @package _global_
data:
  _target_: runner.data.image_folder
  path: ???
  size: 32
  crop: 4
  flip: true
trainer:
  max_epochs: 20
  batch_size: 64
suited_lr:
  adamw: 0.003
