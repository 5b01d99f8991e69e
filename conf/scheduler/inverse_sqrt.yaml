_target_: runner.schedules.inverse_sqrt
warmup: 5%
timescale: null
