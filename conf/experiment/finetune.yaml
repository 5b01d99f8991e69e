# @package _global_
# A small pretrained encoder, with lower rates for lower layers. Give it data.path=DATASET_DICT.
defaults:
  - /param_groups@param_groups: layer_decay
  - override /data: dataset_dict
  - override /model: pretrained
  - override /task: transformers
  - override /scheduler: linear

metrics: [f1]
scheduler:
  warmup: 10%
trainer:
  clip_grad_norm: 1
  eval_every: 0.5ep
