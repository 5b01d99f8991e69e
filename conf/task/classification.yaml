_target_: runner.tasks.classification
ignore_index: -100
