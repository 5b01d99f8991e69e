"""Checking the `BatchResult` that a task returns, and turning it into totals."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from runner.base.errors import ConfigError
from runner.base.metrics import ITEMS, Totals
from runner.tasks import BatchResult

_FIX = "Return runner.BatchResult(loss_sum, count, metrics), each sum a single number."


def checked_sums(result: Any) -> tuple[Any, dict[str, Any]]:
    """Validate a task's result. Returns the loss's divisor, and the sums by name."""
    if not isinstance(result, BatchResult):
        raise ConfigError(f"The task returned a {type(result).__name__}.", _FIX)
    if not isinstance(result.loss_sum, torch.Tensor) or not isinstance(result.metrics, Mapping):
        raise ConfigError("The task's loss_sum must be a tensor, and its metrics a dict.", _FIX)
    for name in result.metrics:
        if name in ("loss", "grad_norm", "skipped") or name.startswith("cur_"):
            raise ConfigError(
                f"The task has a metric named {name}, a name that the runner uses.", "Rename it."
            )
    count, sums = result.count, {"loss": result.loss_sum, **result.metrics}
    if result.weight is not None:
        count, sums[ITEMS] = result.weight, result.count
    for name, value in (*sums.items(), ("count", count)):
        if isinstance(value, torch.Tensor) and value.numel() != 1:
            raise ConfigError(f"The task's {name} has shape {tuple(value.shape)}.", _FIX)
    return count, sums


def totals_of(result: Any, on_device: bool) -> Totals:
    """A task's result as floats. With `on_device`, tensors stay tensors, so nothing waits."""
    (count, sums), convert = checked_sums(result), _detached if on_device else number
    count = convert(count)
    # A mean over no items is NaN, and so is a sum made from one.
    if isinstance(count, torch.Tensor):
        return Totals(count, {k: torch.where(count > 0, convert(v), 0.0) for k, v in sums.items()})
    if not 0 <= count < math.inf:
        raise ConfigError(f"The task's count is {count:g}.", "It is the number of items scored.")
    return Totals(count, {name: convert(value) if count else 0.0 for name, value in sums.items()})


class EmptyBatchMask:
    """Zeroes the gradient of a batch with no counted item, without reading from the GPU.

    A mean over no items is NaN, and its gradient would spoil that of the update's other batches.
    """

    def __init__(self, parameters: Iterable[torch.nn.Parameter]) -> None:
        self.count: Any = 1.0
        for parameter in parameters:
            parameter.register_hook(self._let_through)

    def _let_through(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or gradient.is_sparse or not isinstance(self.count, torch.Tensor):
            return gradient
        return torch.where(self.count > 0, gradient, 0.0)


def one_if_zero(count: Any) -> Any:
    """A count that is safe to divide by. If it is a tensor, this does not read it."""
    return count.where(count > 0, 1.0) if isinstance(count, torch.Tensor) else count or 1.0


def number(value: Any) -> float:
    return float(value.item() if isinstance(value, torch.Tensor) else value)


def on_host(totals: Totals) -> Totals:
    return Totals(number(totals.count), {k: number(value) for k, value in totals.sums.items()})


def _detached(value: Any) -> Any:
    return value.detach().double().reshape(()) if isinstance(value, torch.Tensor) else float(value)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """`model.eval()` and `no_grad`, after which each module gets its own mode back."""
    # A frozen backbone may be kept in eval mode while training.
    modes = {module: module.training for module in model.modules()}
    model.eval()
    with torch.no_grad():
        yield
    model.train()
    for module, training in modes.items():
        module.training = training
