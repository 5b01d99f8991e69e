# @package _global_
defaults:
  - override /optimizer: reference_adamw
  - override /scheduler: warmup_linear

data:
  _target_: bert.texts
  path: ???
  name: distilbert/distilbert-base-uncased
  max_length: 128
model:
  _target_: bert.classifier
  path: ${data.path}
  name: ${data.name}
task:
  _target_: bert.task
optimizer:
  lr: 5.0e-5
scheduler:
  warmup: 10%
param_groups:
  no_decay:
    match: ["*.bias", "*LayerNorm.weight", "*layer_norm.weight"]
    weight_decay: 0
trainer:
  max_epochs: 3
  batch_size: 16
  clip_grad_norm: 1
