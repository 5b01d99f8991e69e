_target_: runner.optim.prodigy
lr: 1
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.01
decouple: true
use_bias_correction: true
# Without this, Prodigy overestimates d during a warmup.
safeguard_warmup: true
d0: 1.0e-6
d_coef: 1
growth_rate: null
