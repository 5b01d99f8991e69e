_target_: runner.schedules.exponential
min_lr: 1%
