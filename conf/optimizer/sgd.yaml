_target_: runner.optim.sgd
lr: 0.1
momentum: 0.9
weight_decay: 0
nesterov: false
