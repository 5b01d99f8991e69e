_target_: runner.schedules.constant
