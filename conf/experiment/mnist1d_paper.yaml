# @package _global_
# Greydanus and Kobak's recipe: Adam at a constant rate, on all 4,000 training examples.
defaults:
  - override /data: mnist1d
  - override /optimizer: torch_adamw
  - override /scheduler: constant

optimizer:
  lr: 0.01
  weight_decay: 0
trainer:
  max_steps: 6000
  batch_size: 100
  val_fraction: 0
