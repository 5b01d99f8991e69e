"""Runs a list of jobs, packed into stacks and trees, on workers. No Hydra."""
