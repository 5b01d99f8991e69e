# A comment after a key is its description in a command's --help.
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
  ema_bias_correction: true
  recompute_batch_norm: true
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
  device: auto  # auto, cpu, cuda, or cuda:1 for the second GPU
  precision: fp32
  parallel: ddp
  compile: false
  tf32: false
  deterministic: false
  num_workers: 0
  allow_code_change: false

# Every schedule takes these, yours too.
scheduler:
  warmup: 0  # updates (100), epochs (2ep) or a share of the run (5%); most curves set their own
  start_lr: 0  # the rate that warmup starts from: 1e-5, or a share of the peak (4%)
  min_lr: 0  # the rate that the decay ends at
  length: 100%  # the schedule's duration, after which the rate holds
  interval: step  # epoch holds the rate through each epoch

metrics: []
param_groups: {}
callbacks: {}

sweep:
  fail_fast: false  # stop at the first run that fails
  stack: auto  # train similar runs as one batched model
  compile: auto  # pass such a model to torch.compile
  share_prefix: true  # train once the updates that several runs have in common
  workers: auto  # how many runs, or groups of runs, train at once
  report: true  # false leaves out the figures and report.html

compare:
  metric: val/loss  # the metric that ranks the runs
  mode: null  # min or max; by default it follows from the metric's name
  tune: [optimizer.lr, lr_scale]  # the keys that are tuned within an entry, rather than compared
  by: null  # the keys whose values get a ranking each; by default the data, model, task and budget

study:
  margin: auto  # the smallest difference that matters: 0.01, or 1% of the best score; auto is twice the standard deviation over seeds near the best settings
  max_runs: null  # the budget in full-length runs, which is never exceeded; by default 25 for each entry, and 15 for each of its tuned keys
  max_time: null  # such as 90min or 8h: no run starts that is not expected to end by then
  min_length: 0.0625  # the shortest run, as a share of the full length; 1 turns short runs off
  max_length: 1  # the longest run, as a share of the full length; below 1, the answer is a forecast
  proxy: null  # a key and smaller values for it, like {model.width:[32,64,128]}; the answer is then a forecast
  lr_range: null  # [low,high]: no rate outside it is tried
  reuse: []  # folders of earlier runs to learn from
  report: true  # false leaves out the figures and report.html
  timeout: null  # the seconds after which a run of your command is killed, and has failed
  length: null  # the full length of a run of your script or function, in its own unit; each run gets its share as {length}
  score: null  # a regular expression whose one group is the score in your command's output
  on_code_change: stop  # once your code has changed: stop, check (train finished runs again and compare) or ignore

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

        python -m runner study                            tune and compare schedules, to an answer
        python -m runner study scheduler=a,b -- CMD...    the same for your own script
        python -m runner scheduler=one_cycle              train one run
        python -m runner -m scheduler=a,b seed=0,1,2      sweep, then compare
        python -m runner preview scheduler=a,b            draw the curves; train nothing
        python -m runner find-lr                          a range test, and a rate to try
        python -m runner compare PATH...                  compare runs on disk, ours or another trainer's
        python -m runner resume DIR                       finish a run, a sweep or a study
        python -m runner status DIR                       a study's answer so far, and its time left
        python -m runner COMMAND --help                   a command's keys, and an example
