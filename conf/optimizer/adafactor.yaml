_target_: runner.optim.adafactor
lr: 0.05
# null: on under scheduler=adafactor, off under any other.
relative_step: null
scale_parameter: true
warmup_init: false
beta1: null
eps: [1.0e-30, 1.0e-3]
clip_threshold: 1
decay_rate: -0.8
weight_decay: 0
