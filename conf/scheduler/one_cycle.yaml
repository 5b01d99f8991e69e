_target_: runner.schedules.one_cycle
warmup: 30%
start_lr: 4%
min_lr: 0.0004%
warmup_func: cos
annealing_func: cos
warmup_exp: 1
annealing_exp: 1
