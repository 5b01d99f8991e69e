_target_: runner.optim.muon
lr: ${oc.select:suited_lr.adamw,0.001}
weight_decay: 0.01
momentum: 0.95
nesterov: true
ns_steps: 5
# Sizes Muon's updates like AdamW's, so that one rate serves both.
adjust_lr_fn: match_rms_adamw
betas: [0.9, 0.999]
eps: 1.0e-8
