# @package _global_
# A byte-level language model. Give it a text: data.path=FILE.
defaults:
  - /param_groups@param_groups: no_decay
  - override /data: text
  - override /model: gpt
  - override /scheduler: cosine

trainer:
  clip_grad_norm: 1
  max_eval_batches: 20
