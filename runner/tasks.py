"""A task scores one batch: `(model, batch) -> BatchResult`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from runner.base.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor, nn

__all__ = ["BatchResult", "classification", "regression"]

IGNORED_TARGET = -100
# What each task logs beside its loss, so that a misspelt name is refused before training.
METRICS = {"classification": ("acc",), "regression": ("mae",)}


@dataclass(frozen=True)
class BatchResult:
    """A batch's loss and metrics, each summed over `count` items (examples, or tokens)."""

    loss_sum: Tensor
    count: int | float | Tensor
    metrics: Mapping[str, float | Tensor] = field(default_factory=dict)


Task = Callable[["nn.Module", Any], BatchResult]


def classification() -> Task:
    """Cross-entropy over the logits' last dimension, ignoring the target -100."""
    import torch

    def score(model: nn.Module, batch: Any) -> BatchResult:
        inputs, targets = _pair(batch, "classification")
        logits = _outputs(model, inputs, "classification")
        if targets.is_floating_point() or logits.shape[:-1].numel() != targets.numel():
            raise ConfigError(
                f"task=classification got logits of shape {tuple(logits.shape)} and "
                f"{targets.dtype} targets of shape {tuple(targets.shape)}.",
                "It needs one integer target for each row of logits, with the classes last.",
            )
        if logits.ndim != 2 or targets.ndim != 1 or targets.dtype != torch.int64:
            logits, targets = logits.reshape(-1, logits.shape[-1]), targets.reshape(-1).long()
        try:
            loss_sum = torch.nn.functional.cross_entropy(
                logits, targets, ignore_index=IGNORED_TARGET, reduction="sum"
            )
        except IndexError as error:
            raise ConfigError(
                f"task=classification got logits of shape {tuple(logits.shape)}: {error}",
                "Number the classes from 0, and give the model one output for each.",
            ) from None
        correct = (logits.detach().argmax(dim=1) == targets).sum()
        return BatchResult(loss_sum, (targets != IGNORED_TARGET).sum(), {"acc": correct})

    return score


def regression() -> Task:
    """Squared error, averaged over each example's outputs. Also logs the absolute error, `mae`."""

    def score(model: nn.Module, batch: Any) -> BatchResult:
        inputs, targets = _pair(batch, "regression")
        outputs, count = _outputs(model, inputs, "regression"), len(targets)
        # Not left to broadcasting, which would compare (n, 1) with (n,) as n by n.
        if outputs.numel() != targets.numel():
            raise ConfigError(
                f"task=regression got outputs of shape {tuple(outputs.shape)} "
                f"and targets of shape {tuple(targets.shape)}.",
                "It needs one output for each number in the target.",
            )
        # Half precision could not hold a large square.
        wide = outputs.float() if outputs.element_size() < 4 else outputs
        errors = wide.reshape(count, -1) - targets.reshape(count, -1)
        mae = errors.detach().abs().mean(dim=1).sum()
        return BatchResult(errors.square().mean(dim=1).sum(), count, {"mae": mae})

    return score


def logged_by(task: str) -> list[str]:
    """The metrics in a run of a built-in task."""
    names = ("loss", *METRICS[task])
    kinds = ("val/", "train/", "train/cur_")
    return [*(kind + name for kind in kinds for name in names), "train/grad_norm"]


def _outputs(model: nn.Module, inputs: Any, task: str) -> Any:
    outputs = model(inputs)
    if not hasattr(outputs, "shape"):
        raise ConfigError(
            f"task={task} needs one tensor, but the model returned a {type(outputs).__name__}.",
            "Return only the outputs, or use your own task (task._target_=...).",
        )
    return outputs


def _pair(batch: Any, task: str) -> Any:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise ConfigError(
            f"task={task} needs (input, target) items, but the data gives others.",
            "Return pairs from the dataset, or use your own task (task._target_=...).",
        )
    return batch
