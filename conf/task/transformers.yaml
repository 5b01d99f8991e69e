_target_: runner.tasks.transformers
