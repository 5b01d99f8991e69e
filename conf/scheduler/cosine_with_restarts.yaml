_target_: runner.schedules.cosine_with_restarts
warmup: 5%
cycles: null
peak_decay: 1
