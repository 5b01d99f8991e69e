_target_: runner.optim.torch_adamw
lr: ${oc.select:suited_lr.adamw,0.001}
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.01
amsgrad: false
