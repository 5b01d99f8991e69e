"""A task scores one batch: `(model, batch) -> BatchResult`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import TYPE_CHECKING, Annotated, Any

from runner.base.errors import ConfigError
from runner.schema.keys import integer

if TYPE_CHECKING:
    from torch import Tensor, nn

__all__ = ["BatchResult", "classification", "regression"]

IGNORED_TARGET = -100
# What each task logs beside its loss, so that a misspelt name is refused before training.
METRICS = {"classification": ("acc",), "regression": ("mae",)}


@dataclass(frozen=True)
class BatchResult:
    """A batch's loss and metrics, each summed over `count` items (examples, or tokens)."""

    loss_sum: "Tensor"
    count: "int | float | Tensor"
    metrics: Mapping[str, "float | Tensor"] = field(default_factory=dict)


Task = Callable[["nn.Module", Any], BatchResult]


def classification(ignore_index: Annotated[int, integer(-(2**63))] = IGNORED_TARGET) -> Task:
    """Cross-entropy over the logits' last dimension, ignoring that target and -100."""
    import torch

    def score(model: "nn.Module", batch: Any) -> BatchResult:
        inputs, targets = _pair(batch, "classification")
        logits = _outputs(model, inputs, "classification")
        if targets.is_floating_point() or not _line_up(logits.shape[:-1], targets.shape):
            raise ConfigError(
                f"task=classification got logits of shape {tuple(logits.shape)} and "
                f"{targets.dtype} targets of shape {tuple(targets.shape)}.",
                "It needs one integer target for each row of logits, with the classes last.",
            )
        if logits.ndim != 2 or targets.ndim != 1 or targets.dtype != torch.int64:
            logits, targets = logits.reshape(-1, logits.shape[-1]), targets.reshape(-1).long()
        if ignore_index != IGNORED_TARGET:
            targets = targets.masked_fill(targets == ignore_index, IGNORED_TARGET)
        try:
            loss_sum = torch.nn.functional.cross_entropy(
                logits, targets, ignore_index=IGNORED_TARGET, reduction="sum"
            )
        except IndexError as error:
            raise ConfigError(
                f"task=classification got logits of shape {tuple(logits.shape)}: {error}",
                "Number the classes from 0, and give the model one output for each. "
                "task.ignore_index names a target that is no class.",
            ) from None
        correct = (logits.detach().argmax(dim=1) == targets).sum()
        return BatchResult(loss_sum, (targets != IGNORED_TARGET).sum(), {"acc": correct})

    return score


def regression() -> Task:
    """Squared error, averaged over each example's outputs. Also logs the absolute error, `mae`."""

    def score(model: "nn.Module", batch: Any) -> BatchResult:
        inputs, targets = _pair(batch, "regression")
        outputs, count = _outputs(model, inputs, "regression"), len(targets)
        # Not left to broadcasting, which would compare (n, 1) with (n,) as n by n.
        if not _line_up(outputs.shape, targets.shape):
            raise ConfigError(
                f"task=regression got outputs of shape {tuple(outputs.shape)} "
                f"and targets of shape {tuple(targets.shape)}.",
                "It needs one output for each number in the target, in the same order.",
            )
        # Half precision could not hold a large square.
        wide = outputs.float() if outputs.element_size() < 4 else outputs
        errors = wide.reshape(count, -1) - targets.reshape(count, -1)
        mae = errors.detach().abs().mean(dim=1).sum()
        return BatchResult(errors.square().mean(dim=1).sum(), count, {"mae": mae})

    return score


def void_label(labels: Collection[int]) -> list[str]:
    """A warning, if the highest label lies far beyond all others, as 255 for "void" does."""
    *others, top = sorted(label for label in labels if label >= 0) or [0]
    if len(others) < 2 or top < 2 * others[-1] + 50:
        return []
    return [
        f"The label {top} is taken as a class, though the others end at {others[-1]}.\n"
        f"If it marks examples that should not count, add task.ignore_index={top}."
    ]


def logged_by(task: str) -> list[str]:
    """The metrics in a run of a built-in task."""
    names = ("loss", *METRICS[task])
    kinds = ("val/", "train/", "train/cur_")
    return [*(kind + name for kind in kinds for name in names), "train/grad_norm"]


def _line_up(ours: Sequence[int], theirs: Sequence[int]) -> bool:
    """Whether one shape is the other with neighbouring axes joined: (4, 3, 5) is (4, 15), but it
    is not (4, 5, 3)."""
    if ours == theirs:
        return True
    a, b = ({*accumulate(shape, mul, initial=1)} for shape in (ours, theirs))
    return max(a) == max(b) and (a <= b or b <= a)


def _outputs(model: "nn.Module", inputs: Any, task: str) -> Any:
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
    if isinstance(batch[1], list | tuple) and batch[1] and isinstance(batch[1][0], str):
        raise text_labels(task)
    return batch


def text_labels(task: str) -> ConfigError:
    return ConfigError(
        f"The data's labels are text, and task={task} needs numbers.",
        "Number them, or use your own task. data=arrays numbers them for task=classification.",
    )
