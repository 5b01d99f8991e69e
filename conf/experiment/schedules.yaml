# @package _global_
# The study behind `make sweep`: 5 schedules, 5 rates and 5 seeds.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scheduler: one_cycle,cosine,linear,wsd,constant
      optimizer.lr: 0.003,0.01,0.02,0.04,0.08
      seed: range(5)
