_target_: runner.tasks.classification
ignore_index: -100
class_weights: null
label_smoothing: 0
void_is_class: false
