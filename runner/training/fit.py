"""Whether a built-in model fits the data, and what a model is told about it."""

import math
from typing import Any

from runner.config.settings import Settings
from runner.data.splits import Data
from runner.errors import ConfigError
from runner.tasks import regression


def fact(key: str, settings: Settings, data: Data) -> Any:
    """`input_shape`, or `num_classes`: for targets that are not classes, their size."""
    if key == "input_shape":
        return tuple(data.example(0, key).shape)
    target = data.example(1, key)
    if settings.task.built_in is regression or target.is_floating_point():
        return math.prod(target.shape)
    return data.num_classes


def check_fit(settings: Settings, data: Data) -> None:
    model = settings.model
    if not (model.built_in and settings.task.built_in) or data.train.collate:
        return
    inputs, target = data.example(0, "input_shape"), data.example(1, "num_classes")
    has = (
        f"the data has {str(inputs.dtype).removeprefix('torch.')} inputs of shape "
        f"{tuple(inputs.shape)} and targets of shape {tuple(target.shape)}"
    )
    tokens = not inputs.is_floating_point() and inputs.ndim == 1 and inputs.shape == target.shape
    if model.name == "gpt" and not tokens:
        raise ConfigError(
            f"{model} takes token ids of shape (length,) and targets of that shape, but {has}.",
            "Use data=text, or another model.",
        )
    if model.name != "gpt" and settings.task.built_in is not regression and target.numel() > 1:
        raise ConfigError(
            f"{model} gives one class for each example, for a target of shape (), but {has}.",
            "Use model=gpt for text, or task=regression for numbers.",
        )
    if settings.task.built_in is not regression and target.is_floating_point():
        raise ConfigError(
            f"{settings.task} needs integer targets, but the data's are {target.dtype}.",
            "Make them integers, or use task=regression to predict numbers.",
        )
