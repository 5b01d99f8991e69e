"""Several runs as one batched computation."""
