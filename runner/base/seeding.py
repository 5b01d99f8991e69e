"""Every seed is derived from a position in the run, such as (seed, step). No state is kept.

So runs that share a seed differ only in what was swept, and a run can continue from any step.
"""

import hashlib
import random

import numpy as np
import torch


def derive(*place: int | str) -> int:
    """The seed for one position, such as ("order", seed, epoch)."""
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=8).digest())


def reseed(*place: int | str, device: torch.device | None = None) -> None:
    """Seed the global generators, which are the ones that users' code draws from."""
    seed = derive(*place)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # Not torch.manual_seed, which is many times slower: it visits every kind of device.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def permutation(size: int, *place: int | str) -> torch.Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(derive(*place)))


def draws(weights: torch.Tensor, *place: int | str) -> torch.Tensor:
    """Sample `len(weights)` indices with replacement. torch.multinomial takes at most 2^24."""
    generator, ends = torch.Generator().manual_seed(derive(*place)), weights.cumsum(0)
    points = torch.rand(len(ends), generator=generator, dtype=ends.dtype) * ends[-1]
    return torch.searchsorted(ends, points, right=True).clamp(max=len(ends) - 1)
