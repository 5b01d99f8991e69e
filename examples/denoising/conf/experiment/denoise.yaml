# @package _global_
data:
  _target_: denoise.waves
  count: 1000
model:
  _target_: denoise.Denoiser
task:
  _target_: denoise.task
  noise: 0.5
callbacks:
  norms:
    _target_: denoise.KeepNorms
optimizer:
  lr: 0.01
