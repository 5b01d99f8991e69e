_target_: runner.optim.dadapt_adam
lr: 1
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.01
decouple: true
use_bias_correction: true
d0: 1.0e-6
growth_rate: null
