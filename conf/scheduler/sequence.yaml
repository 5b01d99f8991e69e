_target_: runner.schedules.sequence
phases: ???
