"""Reporting a run while it trains: its files, wandb and progress bars."""
