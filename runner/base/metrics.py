"""Metrics weighted by count, and which way each one improves."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from runner.base.errors import ConfigError

_LOWER = {"loss", "err", "error", "mse", "rmse", "mae", "nll", "ppl", "perplexity", "wer", "cer"}
_LOWER |= {"mape", "fid", "bpb", "bpc", "divergence", "distance"}
# Higher is better, and they run from 0 to 1.
_SHARES = {"acc", "accuracy", "f1", "auc", "auroc", "precision", "recall", "iou", "top1"}
_SHARES |= {"map", "miou", "dice", "jaccard", "specificity", "auprc", "ndcg", "mrr"}
_HIGHER = _SHARES | {"r2", "psnr", "ssim", "bleu", "rouge", "mcc", "matthews", "kappa", "pearson"}
_HIGHER |= {"spearman", "corr", "explained"}
_NEGATED = {"neg", "negative", "negated", "minus"}
_SPLITS = {"train", "val", "valid", "validation", "eval", "test"}
_NEUTRAL = _SPLITS | {"mean", "avg", "median", "log", "root", "squared", "absolute", "one", "1"}
# With one of these, the name is of some function of the metric.
_TRANSFORMED = {"inv", "inverse", "reciprocal", "drop", "reduction", "improvement", "gain", "std"}

# Among the sums: the number of items, where `count` is their weight in the loss.
ITEMS = "/items"


@dataclass
class Totals:
    """Sums over counted items. Divided once, at the end: batches hold different numbers of them.

    On a GPU they are tensors until they are fetched.
    """

    count: Any = 0.0
    sums: dict[str, Any] = field(default_factory=dict)

    def add(self, other: "Totals") -> None:
        self.count = self.count + other.count
        for name, value in other.sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value

    def means(self, prefix: str) -> dict[str, float]:
        items = self.sums.get(ITEMS, self.count)
        means = {}
        for name, total in self.sums.items():
            if name != ITEMS:
                divisor = self.count if name == "loss" else items
                means[prefix + name] = total / divisor if self.count else math.nan
        return means

    @property
    def finite(self) -> bool:
        return math.isfinite(self.sums.get("loss", 0.0))


def direction(metric: str) -> Literal["min", "max"] | None:
    """`min` or `max`, if the metric's name tells which is better."""
    words = _words(metric)
    if words & _TRANSFORMED or not words & (_LOWER | _HIGHER):
        return None
    lower = bool(words & _LOWER)
    if words & _NEGATED:
        # `neg_mean_loss` is negated, but `neg_loss` may be the loss on the negative examples.
        others = words - _NEGATED - _LOWER - _HIGHER
        if not (others <= _NEUTRAL and (others - _SPLITS or "minus" in words)):
            return None
        lower = not lower
    return "min" if lower else "max"


def unknown_direction(key: str, metric: str, mode_key: str) -> ConfigError:
    return ConfigError(
        f"{key}={metric} does not say which way is better.",
        f"Check the name, or add {mode_key}=min or {mode_key}=max.",
    )


def name_words(name: str) -> list[str]:
    """In lower case. `-loss` and `1-acc` begin with `minus`, and `1/loss` with `inverse`."""
    name = re.sub(r"(^|/)\s*(1\s*)?[-−]\s*(?=\w)", r"\1minus ", name.casefold())
    return re.findall(r"[^\W_]+", re.sub(r"^1\s*/", "inverse ", name))


def describe(metrics: Mapping[str, float | None], *names: str) -> str:
    """`val/loss 0.2113  val/acc 93.5%`, for those of `names` that are present."""
    return "  ".join(
        f"{name} {format_value(name, metrics[name])}" for name in names if name in metrics
    )


def format_value(metric: str, value: float | None) -> str:
    if value is None:
        return "nan"
    return f"{value:.1%}" if is_accuracy(metric) else f"{value:.4g}"


def is_share(metric: str) -> bool:
    """Whether its name says that it runs from 0 to 1."""
    return direction(metric) == "max" and not (_HIGHER - _SHARES | _NEGATED) & _words(metric)


def _words(metric: str) -> set[str]:
    return {re.sub(r"top\d+", "top1", word) for word in name_words(metric)}


def is_accuracy(metric: str) -> bool:
    return metric.rpartition("/")[2] == "acc"


class Smoother:
    """A moving average of a noisy loss, which can tell when it has blown up."""

    _KEEP = 0.9
    # Before this many values, the average is mostly noise.
    SETTLING = 10

    def __init__(self) -> None:
        self.values: list[float] = []
        self._sum = self._weight = 0.0

    def add(self, loss: float) -> None:
        if math.isfinite(loss):
            self._sum = self._KEEP * self._sum + loss
            self._weight = self._KEEP * self._weight + 1
        self.values.append(self._sum / self._weight if self._weight else math.nan)

    @property
    def blown_up(self) -> bool:
        """At four times its lowest value, and above where it began."""
        if len(self.values) <= self.SETTLING:
            return False
        lowest = min(self.values[self.SETTLING :])
        return self.values[-1] > max(lowest + 3 * abs(lowest), self.values[self.SETTLING])
