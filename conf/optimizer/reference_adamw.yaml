defaults:
  - _self_
  - optional adamw_rate@_here_: ${data}

_target_: runner.optim.reference_adamw
lr: 0.001
betas: [0.9, 0.999]
eps: 1.0e-6
weight_decay: 0.01
correct_bias: true
