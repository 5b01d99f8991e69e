_target_: runner.schedules.torch
name: ???
args: {}
monitor: val/loss
