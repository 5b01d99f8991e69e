_target_: runner.schedules.wsd
warmup: 5%
decay: 20%
annealing_func: 1-sqrt
