_target_: runner.models.linear
