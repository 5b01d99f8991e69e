_target_: hydra_plugins.runner_sweep.RunnerSweeper
params: null
