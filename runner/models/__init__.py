"""The built-in models. Their keys can be checked without importing torch."""

import math
from typing import TYPE_CHECKING, Literal

from runner.base import extras
from runner.schema.keys import BelowOne, Count, Text

if TYPE_CHECKING:
    from torch import nn

__all__ = ["cnn", "gpt", "gru", "linear", "mlp", "pretrained", "resnet"]

Axis = Literal["first", "last"] | None


def linear(input_shape: tuple[int, ...], num_classes: int) -> "nn.Module":
    from runner.models.mnist1d_models import Linear

    return Linear(math.prod(input_shape), num_classes)


def mlp(input_shape: tuple[int, ...], num_classes: int, hidden: Count = 100) -> "nn.Module":
    from runner.models.mnist1d_models import MLP

    return MLP(math.prod(input_shape), num_classes, hidden)


def cnn(
    input_shape: tuple[int, ...], num_classes: int, channels: Count = 25, channel_axis: Axis = None
) -> "nn.Module":
    """For a signal, MNIST-1D's. For an image, two blocks of convolution and pooling."""
    from runner.models.image_models import two_blocks
    from runner.models.mnist1d_models import CNN

    if len(input_shape) > 2 or (_is_grey_image(input_shape) and not channel_axis):
        return two_blocks(input_shape, num_classes, channels, channel_axis)
    return CNN(input_shape, num_classes, channels, channel_axis)


def _is_grey_image(shape: tuple[int, ...]) -> bool:
    """Two dimensions are one if square, and otherwise channels and length."""
    return len(shape) == 2 and shape[0] == shape[1] >= 4


def gru(
    input_shape: tuple[int, ...], num_classes: int, hidden: Count = 6, channel_axis: Axis = None
) -> "nn.Module":
    from runner.models.mnist1d_models import GRU

    return GRU(input_shape, num_classes, hidden, channel_axis)


def resnet(
    input_shape: tuple[int, ...],
    num_classes: int,
    channels: Count = 16,
    blocks: Count = 1,
    channel_axis: Axis = None,
) -> "nn.Module":
    from runner.models import image_models

    return image_models.resnet(input_shape, num_classes, channels, blocks, channel_axis)


def gpt(
    input_shape: tuple[int, ...],
    num_classes: int,
    width: Count = 128,
    layers: Count = 2,
    heads: Count = 4,
    dropout: BelowOne = 0,
) -> "nn.Module":
    from runner.models.gpt_model import GPT

    return GPT(input_shape[-1], num_classes, width, layers, heads, dropout)


def pretrained(
    num_classes: int, name: Text = "sentence-transformers/all-MiniLM-L6-v2"
) -> "nn.Module":
    """A transformers model under a new head for classes, or for one number."""
    keys = {"num_labels": num_classes, "ignore_mismatched_sizes": True, "dtype": "float32"}
    model: nn.Module = extras.pretrained("AutoModelForSequenceClassification", name, **keys)
    return model
