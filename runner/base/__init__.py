"""What every layer uses: errors, the terminal, files, signals, seeds and metrics."""
