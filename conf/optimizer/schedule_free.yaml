_target_: runner.optim.schedule_free
lr: ${oc.select:suited_lr.adamw,0.0025}
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.01
warmup_steps: 0
r: 0
weight_lr_power: 2
