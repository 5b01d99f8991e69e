_target_: runner.schedules.polynomial
warmup: 5%
power: 2
