_target_: runner.schedules.plateau
monitor: val/loss
mode: null
factor: 0.1
patience: 10
threshold: 1.0e-4
threshold_mode: rel
cooldown: 0
