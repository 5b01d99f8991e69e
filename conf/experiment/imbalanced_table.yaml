# @package _global_
# A rare class in a table, judged by AUROC. Give it data.path=FILE data.target=COLUMN.
defaults:
  - override /data: table
  - override /model: mlp
  - override /scheduler: cosine

metrics: [auroc, average_precision, balanced_acc]
task:
  class_weights: balanced
trainer:
  max_epochs: 60
  monitor: val/auroc
  select: best
  early_stopping: 10
compare:
  metric: val/auroc
