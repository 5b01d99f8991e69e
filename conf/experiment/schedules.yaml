# @package _global_
# The grid behind `make sweep`: 4 schedules, 6 rates and 5 seeds.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scheduler: one_cycle,cosine,wsd,constant
      optimizer.lr: 0.005,0.01,0.02,0.04,0.08,0.16
      seed: range(5)
