_target_: runner.tasks.classification
