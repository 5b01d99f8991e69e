_target_: runner.schedules.cosine
warmup: 5%
