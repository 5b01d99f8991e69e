"""A task scores one batch: `(model, batch) -> BatchResult`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from runner.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor, nn

__all__ = ["BatchResult", "classification"]

IGNORED_TARGET = -100
# What a run of a built-in task logs.
LOGGED = (
    *(kind + name for kind in ("val/", "train/", "train/cur_") for name in ("loss", "acc")),
    "train/grad_norm",
)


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
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise ConfigError(
                "task=classification needs (input, target) items, but the data gives others.",
                "Return pairs from the dataset, or use your own task (task._target_=...).",
            )
        inputs, targets = batch
        logits = model(inputs)
        if targets.is_floating_point() or logits.shape[:-1].numel() != targets.numel():
            raise ConfigError(
                f"task=classification got logits of shape {tuple(logits.shape)} and "
                f"{targets.dtype} targets of shape {tuple(targets.shape)}.",
                "It needs one integer target for each row of logits, with the classes last.",
            )
        logits, targets = logits.reshape(-1, logits.shape[-1]), targets.reshape(-1).long()
        loss_sum = torch.nn.functional.cross_entropy(
            logits, targets, ignore_index=IGNORED_TARGET, reduction="sum"
        )
        correct = (logits.argmax(dim=1) == targets).sum()
        return BatchResult(loss_sum, (targets != IGNORED_TARGET).sum(), {"acc": correct})

    return score
