"""What a run leaves: its folder, its wandb run and its progress bars. No torch."""
