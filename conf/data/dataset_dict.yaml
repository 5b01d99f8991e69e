# @package _global_
data:
  _target_: runner.data.dataset_dict
  path: ???
  tokenizer: ${model.name}
  columns: [text]
  target: label
  max_length: 128
trainer:
  max_epochs: 3
  batch_size: 16
suited_lr:
  adamw: 1.0e-4
