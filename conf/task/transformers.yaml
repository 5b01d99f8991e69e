_target_: runner.tasks.transformers
void_is_class: false
