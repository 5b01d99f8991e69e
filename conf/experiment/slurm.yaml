# @package _global_
# One SLURM job for each stack, tree or lone run of a sweep. A job that is about
# to run out of time saves a checkpoint, goes back into the queue, and continues.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    gpus_per_node: 1
    cpus_per_task: 4
    timeout_min: 240
    max_num_timeout: 20
    signal_delay_s: 120
    array_parallelism: 32
