"""The `metrics` key: the metrics that are computed over a whole held-out split."""

import re
from typing import Any

from runner.base.errors import ConfigError, show, suggest
from runner.schema.parts import Part

MULTILABEL_METRICS = ("auroc", "average_precision", "f1", "precision", "recall", "acc")
CLASSIFICATION_METRICS = (*MULTILABEL_METRICS, "balanced_acc", "mcc", "top5", "perplexity")
REGRESSION_METRICS = ("r2", "rmse", "mae", "pearson", "spearman")
TOP_K = re.compile(r"top([1-9]\d*)")

# By name: a user's target, or None for one of ours.
Metrics = dict[str, Part | None]


def read_metrics(values: Any) -> Metrics:
    found: Metrics = {}
    if values and not isinstance(values, list):
        values = [values]
    for index, value in enumerate(values or ()):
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
    name, known = target.lower(), (*CLASSIFICATION_METRICS, *REGRESSION_METRICS)
    if keys or not (name in known or TOP_K.fullmatch(name)):
        raise ConfigError(
            f"metrics holds {show(value)}, which is not a metric.",
            f"{suggest(name, known)}Use {', '.join(known)}, or a target like "
            "torchmetrics.classification.BinarySpecificity.",
        )
    return name, None
