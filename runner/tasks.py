"""A task scores one batch: `(model, batch) -> BatchResult`."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from operator import mul
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import PlainValidator

from runner.base.errors import ConfigError
from runner.schema.keys import Flag, Integer, Invalid, ListOf, Positive, UpToOne, validate

if TYPE_CHECKING:
    from torch import Tensor, nn

__all__ = ["BatchResult", "classification", "multilabel", "regression", "transformers"]

IGNORED_TARGET = -100
# What each task logs beside its loss, so that a misspelt name is refused before training.
METRICS = dict.fromkeys(("classification", "multilabel", "transformers"), ("acc",))
METRICS |= {"regression": ("mae",)}


@dataclass(frozen=True)
class BatchResult:
    """A batch's loss and metrics, each summed over `count` items (examples, or tokens)."""

    loss_sum: "Tensor"
    count: "int | float | Tensor"
    metrics: Mapping[str, "float | Tensor"] = field(default_factory=dict)
    # For the config's `metrics`: logits with the classes last, or numbers, and the truth.
    predictions: "Tensor | None" = None
    targets: "Tensor | None" = None
    # Where the loss weighs its items: the sum of their weights, which its mean divides by.
    weight: "float | Tensor | None" = None


Task = Callable[["nn.Module", Any], BatchResult]


def _class_weights(value: Any) -> Any:
    if isinstance(value, str) and value != "balanced":
        raise Invalid("is not an option", "Use balanced, or a weight for each class: [1,10].")
    return value if value == "balanced" else validate(ListOf[Positive], value)


def classification(
    ignore_index: Integer = IGNORED_TARGET,
    class_weights: Annotated[Any, PlainValidator(_class_weights)] | None = None,
    label_smoothing: UpToOne = 0,
    void_is_class: Flag = False,
) -> Task:
    """Cross-entropy over the logits' last dimension, ignoring that target and -100.

    `void_is_class` turns off the data's check for a label such as 255 or -1.
    """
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
        weights = _weights(class_weights, logits) if class_weights else None
        try:
            loss_sum = torch.nn.functional.cross_entropy(
                logits, targets, weights, reduction="sum", label_smoothing=label_smoothing
            )
        except IndexError as error:
            raise ConfigError(
                f"task=classification got logits of shape {tuple(logits.shape)}: {error}",
                "Number the classes from 0, and give the model one output for each. "
                "task.ignore_index names a target that is no class.",
            ) from None
        correct = (_guesses(logits.detach()) == targets).sum()
        counted = targets != IGNORED_TARGET
        weight = (weights[targets.clamp(min=0)] * counted).sum() if weights is not None else None
        return BatchResult(loss_sum, counted.sum(), {"acc": correct}, logits, targets, weight)

    return score


def _guesses(logits: "Tensor") -> "Tensor":
    import torch

    wide = logits.is_cpu and logits.dtype == torch.float32 and logits.shape[1] > 64
    if wide and type(logits) is torch.Tensor and not torch._C._are_functorch_transforms_active():
        # Over a vocabulary, NumPy's is ten times as fast.
        return torch.from_numpy(logits.numpy().argmax(axis=1))
    return logits.argmax(dim=1)


def _weights(given: tuple[float, ...], logits: "Tensor") -> "Tensor":
    if len(given) != logits.shape[-1]:
        raise ConfigError(
            f"task.class_weights has {len(given)} classes, and the model {logits.shape[-1]}.",
            "Give each class a weight.",
        )
    return _constant(given, logits.device, logits.element_size() == 8)


@cache
def _constant(values: tuple[float, ...], device: Any, wide: bool) -> "Tensor":
    """Kept, since a copy to a GPU waits for it."""
    import torch

    return torch.tensor(values, dtype=torch.float64 if wide else torch.float32, device=device)


def multilabel() -> Task:
    """Binary cross-entropy on one logit for each label, averaged over an example's labels."""
    import torch

    def score(model: "nn.Module", batch: Any) -> BatchResult:
        need = "one logit for each label, and a 0 or a 1 for each in the target"
        logits, targets = _side_by_side(model, batch, "multilabel", "logits", need)
        targets, count = targets.to(logits.dtype), len(targets)
        losses = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, targets, reduction="none"
        )
        correct = ((logits.detach() > 0) == (targets > 0.5)).to(logits.dtype).mean(dim=1).sum()
        return BatchResult(losses.mean(dim=1).sum(), count, {"acc": correct}, logits, targets)

    return score


def transformers(void_is_class: Flag = False) -> Task:
    """For a model that takes a dict of tensors and returns its own mean loss."""
    import torch

    def score(model: Any, batch: Any) -> BatchResult:
        inputs = _keywords(model, batch)
        output = model(**inputs)
        fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
        if (loss := fields.get("loss")) is None:
            raise ConfigError(
                f"task=transformers got no loss from the model, given {', '.join(inputs)}.",
                "Give the data a column named labels, and use a model with a head.",
            )
        labels, logits = inputs.get("labels"), fields.get("logits")
        if labels is None or logits is None or labels.is_floating_point():
            examples = len(next(iter(inputs.values())))
            return BatchResult(loss * examples, examples, {}, logits, labels)
        inner = next((each for each in model.modules() if hasattr(each, "can_generate")), None)
        if inner and inner.can_generate() and not inner.config.is_encoder_decoder:
            # A causal model scores each position against the next label.
            labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED_TARGET)
        count, sums = (labels != IGNORED_TARGET).sum(), {}
        if logits.shape[:-1].numel() == labels.numel():
            sums["acc"] = (logits.detach().argmax(dim=-1).flatten() == labels.flatten()).sum()
        return BatchResult(loss * count, count, sums, logits, labels)

    return score


def _keywords(model: Any, batch: Any) -> dict[str, Any]:
    """Without the columns that the model does not name, as transformers' Trainer does."""
    if not isinstance(batch, Mapping):
        raise ConfigError(
            f"task=transformers needs batches that are dicts, but got a {type(batch).__name__}.",
            "Return items like {'input_ids': ..., 'labels': ...}, or use task=classification.",
        )
    tensors = {"labels" if k == "label" else k: v for k, v in batch.items() if hasattr(v, "shape")}
    named = inspect.signature(model.forward).parameters
    return {k: v for k, v in tensors.items() if k in named} if "labels" in named else tensors


def regression() -> Task:
    """Squared error, averaged over each example's outputs. Also logs the absolute error, `mae`."""

    def score(model: "nn.Module", batch: Any) -> BatchResult:
        need = "one output for each number in the target, in the same order"
        outputs, targets = _side_by_side(model, batch, "regression", "outputs", need)
        errors, count = outputs - targets, len(targets)
        mae = errors.detach().abs().mean(dim=1).sum()
        return BatchResult(errors.square().mean(dim=1).sum(), count, {"mae": mae}, outputs, targets)

    return score


def _side_by_side(model: "nn.Module", batch: Any, task: str, what: str, need: str) -> Any:
    """The outputs and the targets, with a row of each for each example."""
    inputs, targets = _pair(batch, task)
    outputs = _outputs(model, inputs, task)
    # Not left to broadcasting, which would compare (n, 1) with (n,) as n by n.
    if not _line_up(outputs.shape, targets.shape):
        raise ConfigError(
            f"task={task} got {what} of shape {tuple(outputs.shape)} "
            f"and targets of shape {tuple(targets.shape)}.",
            f"It needs {need}.",
        )
    # Half precision could not hold a large square.
    wide = outputs.float() if outputs.element_size() < 4 else outputs
    return wide.reshape(len(targets), -1), targets.reshape(len(targets), -1)


def logged_by(task: str, measures: Collection[str]) -> list[str]:
    """The metrics in a run of a built-in task."""
    names = ("loss", *METRICS[task])
    kinds = ("val/", "train/", "train/cur_")
    own = [kind + name for kind in kinds for name in names]
    return [*(f"val/{name}" for name in measures), *own, "train/grad_norm"]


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
