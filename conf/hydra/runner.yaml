# Not in config.yaml, whose overrides would win over those of a preset.
defaults:
  - override /hydra/job_logging: stdout
  - override /hydra/sweeper: runner
  - override /hydra/launcher: runner
