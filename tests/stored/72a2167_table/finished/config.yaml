# The resolved config of a run of `runner`.
seed: 0
lr_scale: 1
branch_from: null
trainer:
  max_epochs: 20
  max_steps: 6
  batch_size: 8
  gradient_accumulation_steps: 1
  clip_grad_norm: null
  shuffle: true
  drop_last: false
  sampler: null
  ema: null
  monitor: val/loss
  monitor_mode: null
  select: last
  early_stopping: null
  val_fraction: 0.1
  test_fraction: 0.1
  eval_every: null
  max_eval_batches: null
  checkpoint_every: null
  keep_checkpoints: []
  save: all
  device: cpu
  precision: fp64
  parallel: ddp
  compile: false
  tf32: false
  deterministic: false
  num_workers: 0
scheduler:
  warmup: 30%
  start_lr: 4%
  min_lr: 0.0004%
  length: 100%
  interval: step
  _target_: runner.schedules.one_cycle
  warmup_func: cos
  annealing_func: cos
  warmup_exp: 1
  annealing_exp: 1
  cycle_momentum: false
  base_momentum: 0.85
  max_momentum: 0.95
metrics: []
param_groups: {}
callbacks: {}
sweep:
  fail_fast: false
  stack: auto
  compile: auto
  share_prefix: true
  workers: auto
  report: true
compare:
  metric: val/loss
  mode: null
  tune:
  - optimizer.lr
  - lr_scale
  by: null
study:
  margin: auto
  max_runs: null
  lr_range: null
  reuse: []
  report: true
  timeout: null
limits:
  jobs: 10000
  config_values: 100000
model:
  _target_: runner.models.linear
task:
  _target_: runner.tasks.classification
  ignore_index: -100
  class_weights: null
  label_smoothing: 0
optimizer:
  _target_: runner.optim.torch_adamw
  lr: 0.003
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  amsgrad: false
logger:
  mode: disabled
data:
  _target_: runner.data.table
  path: t.csv
  target: y
  drop: []
  decimal: null
