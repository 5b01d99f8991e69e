_target_: runner.schedules.piecewise
spec: ???
