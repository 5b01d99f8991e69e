# @package _global_
data:
  _target_: runner.data.text_stream
  path: ???
  context: 64
suited_lr:
  adamw: 0.005
