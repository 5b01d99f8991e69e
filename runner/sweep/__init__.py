"""Training a list of jobs: which train together, and on which workers or SLURM jobs."""
