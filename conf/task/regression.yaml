_target_: runner.tasks.regression
