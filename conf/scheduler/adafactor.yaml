_target_: runner.schedules.adafactor
