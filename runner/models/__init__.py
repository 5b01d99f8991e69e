"""The built-in models. Their keys can be checked without importing torch."""

import math
from typing import TYPE_CHECKING

from runner.keys import Count

if TYPE_CHECKING:
    from torch import nn

__all__ = ["cnn", "gru", "linear", "mlp"]


def linear(input_shape: tuple[int, ...], num_classes: int) -> "nn.Module":
    from runner.models.mnist1d import Linear

    return Linear(math.prod(input_shape), num_classes)


def mlp(input_shape: tuple[int, ...], num_classes: int, hidden: Count = 100) -> "nn.Module":
    from runner.models.mnist1d import MLP

    return MLP(math.prod(input_shape), num_classes, hidden)


def cnn(input_shape: tuple[int, ...], num_classes: int, channels: Count = 25) -> "nn.Module":
    from runner.models.mnist1d import CNN

    return CNN(input_shape, num_classes, channels)


def gru(input_shape: tuple[int, ...], num_classes: int, hidden: Count = 6) -> "nn.Module":
    from runner.models.mnist1d import GRU

    return GRU(input_shape, num_classes, hidden)
