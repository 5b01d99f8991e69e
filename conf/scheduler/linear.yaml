_target_: runner.schedules.linear
warmup: 5%
