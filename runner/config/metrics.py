"""`metrics`: what is measured over a whole held-out split."""

import re
from typing import Any

from runner.base.errors import ConfigError, show, suggest
from runner.schema.parts import Part

OF_LABELS = ("auroc", "average_precision", "f1", "precision", "recall", "acc")
OF_CLASSES = (*OF_LABELS, "balanced_acc", "mcc", "top5", "perplexity")
OF_NUMBERS = ("r2", "rmse", "mae", "pearson", "spearman")
TOP = re.compile(r"top([1-9]\d*)")

# By name: a user's target, or None for one of ours.
Metrics = dict[str, Part | None]


def read_metrics(values: Any) -> Metrics:
    found: Metrics = {}
    for index, value in enumerate(values if isinstance(values, list) else [values] * bool(values)):
        name, part = _read_metric(f"metrics.{index}", value)
        if name in found or name == "loss":
            raise ConfigError(f"metrics has a second {name}.", "Remove it, or give it a name.")
        found[name] = part
    return found


def _read_metric(path: str, value: Any) -> tuple[str, Part | None]:
    keys = dict(value) if isinstance(value, dict) else {"_target_": show(value)}
    target = str(keys.pop("_target_", ""))
    if "." in target:
        kind = re.sub("^(Binary|Multiclass|Multilabel)", "", target.rpartition(".")[2])
        name = keys.pop("name", re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", kind).lower())
        return str(name), Part(path, target, keys)
    name, known = target.lower(), (*OF_CLASSES, *OF_NUMBERS)
    if keys or not (name in known or TOP.fullmatch(name)):
        raise ConfigError(
            f"metrics holds {show(value)}, which is not a metric.",
            f"{suggest(name, known)}Use {', '.join(known)}, or a target like "
            "torchmetrics.classification.BinarySpecificity.",
        )
    return name, None
