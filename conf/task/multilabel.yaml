_target_: runner.tasks.multilabel
