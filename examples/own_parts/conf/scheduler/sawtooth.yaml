_target_: spirals.sawtooth
teeth: 3
warmup: 5%
