defaults:
  - _self_
  - model: cnn
  - task: classification
  - optimizer: torch_adamw
  - scheduler: one_cycle
  - logger: wandb
  - data: mnist1d
  - hydra/runner@_global_

seed: 0
lr_scale: 1
branch_from: null

trainer:
  max_epochs: 10
  max_steps: null
  batch_size: 32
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
  stop_if_dead: false
  val_fraction: 0.1
  test_fraction: 0
  group_duplicates: true
  eval_every: null
  max_eval_batches: null
  checkpoint_every: null
  keep_checkpoints: []
  save: all
  device: auto
  precision: fp32
  parallel: ddp
  compile: false
  tf32: false
  deterministic: false
  num_workers: 0
  allow_code_change: false

# Every schedule takes these, yours too.
scheduler:
  warmup: 0
  start_lr: 0
  min_lr: 0
  length: 100%
  interval: step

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
  tune: [optimizer.lr, lr_scale]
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

hydra:
  # With microseconds, so that runs started together get a folder each.
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}_sweep
  output_subdir: null
  job_logging:
    loggers:
      matplotlib: {level: WARNING}
  help:
    header: |
      runner: which learning-rate schedule is best for your model, and is the difference real?

        python -m runner study                            tune and race schedules, to an answer
        python -m runner study scheduler=a,b -- CMD...    the same for your own script
        python -m runner scheduler=one_cycle              train one run
        python -m runner -m scheduler=a,b seed=0,1,2      sweep, then compare
        python -m runner preview scheduler=a,b            draw the curves; train nothing
        python -m runner find-lr                          a range test, and a rate to try
        python -m runner compare PATH...                  compare runs on disk, ours or another trainer's
        python -m runner resume DIR                       finish a run, a sweep or a study
