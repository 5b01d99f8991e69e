"""The folders of runs and sweeps: writing them, and reading them back. No torch."""
