"""Your own data, model and schedule. From this folder:

python -m runner -m data=spirals model=small_net scheduler=sawtooth,cosine seed=0,1,2
"""

import math
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.data import TensorDataset


def data(points: int, noise: float) -> dict[str, TensorDataset]:
    """Three spiral arms. The runner holds out validation and test points."""
    arm, radius = torch.arange(points) % 3, torch.rand(points)
    angle = 4 * radius + 2 * math.pi * arm / 3 + noise * torch.randn(points)
    positions = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)
    return {"train": TensorDataset(positions, arm)}


class SmallNet(nn.Sequential):
    # The runner passes input_shape and num_classes because they are named here.
    def __init__(self, input_shape: tuple[int], num_classes: int, width: int) -> None:
        hidden = nn.Linear(input_shape[0], width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
        super().__init__(*hidden, nn.Linear(width, num_classes))


def sawtooth(teeth: int) -> Callable[[float], float]:
    """From progress in [0, 1] to a factor in [0, 1]. Warmup and the floor are added around it."""
    return lambda progress: (1 - progress) * (1 - progress * teeth % 1)
