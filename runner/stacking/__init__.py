"""Training several runs as one batched computation, a stack, under `torch.vmap`."""
