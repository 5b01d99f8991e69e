"""Saving a run's state, and reading it back to resume or to branch."""
