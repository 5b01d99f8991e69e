_target_: runner.schedules.constant
warmup: 5%
