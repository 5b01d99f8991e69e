# @package _global_
# A byte-level language model on a stream, counted in tokens. Give it a text: data.path=FILE.
defaults:
  - /param_groups@param_groups: no_decay
  - override /data: text_stream
  - override /model: gpt
  - override /scheduler: wsd

metrics: [perplexity]
scheduler:
  warmup: 200ktok
trainer:
  max_steps: 2Mtok
  clip_grad_norm: 1
