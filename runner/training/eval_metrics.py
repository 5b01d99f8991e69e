"""The config's `metrics`, over a whole held-out split. A mean of batches' AUROCs is no AUROC."""

import math
import re
import warnings
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from runner.base.errors import ConfigError, first_line
from runner.base.metrics import Totals
from runner.config.job import Job
from runner.config.metrics import REGRESSION_METRICS, TOP_K
from runner.schema import targets as parts
from runner.schema.parts import Part
from runner.tasks import IGNORED_TARGET, regression
from runner.training.distributed.process_group import Processes

# torchmetrics' classes whose value depends only on the order of the scores.
_OF_RANKING = re.compile(r"AUROC|AveragePrecision|LogAUC|EER|Ranking|CoverageError")


@dataclass
class _TotalsWithMetrics(Totals):
    values: dict[str, float] = field(default_factory=dict)

    def means(self, prefix: str) -> dict[str, float]:
        return super().means(prefix) | {prefix + name: v for name, v in self.values.items()}


class EvalMetrics:
    """Collects one run's predictions during one evaluation."""

    def __init__(self, job: Job) -> None:
        self._job = job
        # These are means over items, so a language model's logits need not be kept.
        self._summed = [
            name for name, part in job.metrics.items() if not part and _is_mean_over_items(name)
        ]
        self._sums, self._kept = Totals(), list[tuple[Tensor, Tensor]]()

    def add(self, predictions: Any, targets: Any) -> None:
        if not self._job.metrics:
            return
        predictions, targets = _as_rows(predictions, targets, self._job)
        if len(self._summed) < len(self._job.metrics):
            self._kept.append((predictions.to("cpu", copy=True), targets.to("cpu", copy=True)))
        if self._summed and (count := len(targets)):
            means = {name: _mean_of(name, predictions, targets) for name in self._summed}
            self._sums.add(Totals(count, {name: count * mean for name, mean in means.items()}))

    def compute(self, totals: Totals, processes: Processes) -> Totals:
        """`totals`, extended by the metrics over the predictions of all processes."""
        if not self._job.metrics:
            return totals
        sums, kept = Totals(), []
        for own_sums, own_kept in processes.all_gather((self._sums, self._kept)):
            sums.add(own_sums)
            kept += own_kept
        values = dict.fromkeys(self._job.metrics, math.nan) | sums.means("")
        if "perplexity" in self._summed:
            # torch's exp gives infinity where math's would raise.
            loss = torch.tensor(values["perplexity"], dtype=torch.float64)
            values["perplexity"] = loss.exp().item()
        predictions, targets = map(torch.cat, zip(*kept, strict=True)) if kept else [Tensor()] * 2
        if len(targets) > 1 and predictions.isfinite().all():
            split = _WholeSplit(predictions, targets, self._job)
            with warnings.catch_warnings(action="ignore"):
                for name, part in self._job.metrics.items():
                    if name not in self._summed:
                        values[name] = split.by_target(part) if part else split.by_name(name)
        return _TotalsWithMetrics(totals.count, totals.sums, values)


def _is_mean_over_items(name: str) -> bool:
    return name == "perplexity" or bool(TOP_K.fullmatch(name))


def _as_rows(predictions: Any, targets: Any, job: Job) -> tuple[Tensor, Tensor]:
    """Reshape to logits (items, classes) and targets (items,), or to two of (items, outputs)."""
    if not (isinstance(predictions, Tensor) and isinstance(targets, Tensor)):
        raise ConfigError(
            f"metrics=[{','.join(job.metrics)}] needs predictions, and {job.task} gives none.",
            "Return BatchResult(..., predictions=logits, targets=labels).",
        )
    predictions, targets = predictions.detach(), targets.detach()
    if predictions.numel() == targets.numel():
        rows = len(targets) if targets.ndim == 2 else targets.numel()
        predictions, targets = predictions.reshape(rows, -1), targets.reshape(rows, -1)
        if targets.is_floating_point() or job.task.built_in is regression:
            return predictions, targets
        counted = (targets != IGNORED_TARGET).all(dim=1)
    elif predictions.shape[:-1].numel() == targets.numel() and not targets.is_floating_point():
        predictions, targets = predictions.flatten(0, -2), targets.flatten()
        counted = targets != IGNORED_TARGET
    else:
        raise ConfigError(
            f"metrics cannot compare predictions of shape {tuple(predictions.shape)} with "
            f"{targets.dtype} targets of shape {tuple(targets.shape)}.",
            "Give logits with the classes last and integer targets, or two tensors of one shape.",
        )
    return predictions[counted], targets[counted]


def _mean_of(name: str, logits: Tensor, targets: Tensor) -> float:
    from torchmetrics import functional

    if targets.ndim > 1:
        raise _unsuitable(name, "a logit for each class")
    # On the host: these check their arguments, which waits for a GPU anyway.
    logits, targets, classes = logits.double().cpu(), targets.long().cpu(), logits.shape[1]
    if name == "perplexity":
        return float(torch.nn.functional.cross_entropy(logits, targets))
    best = min(int(name[3:]), classes)
    return float(
        functional.accuracy(logits, targets, "multiclass", num_classes=classes, top_k=best)
    )


def _unsuitable(name: str, needs: str) -> ConfigError:
    return ConfigError(f"metrics holds {name}, which needs {needs}.", "Choose another metric.")


def _log_odds(logits: Tensor) -> Tensor:
    """log(p / (1 - p)) for each class's probability p, without rounding p to 0 or 1."""
    top, likeliest = logits.max(dim=1, keepdim=True)
    log_p = logits.log_softmax(dim=1)
    # Only the likeliest class can have p near 1.
    rest = logits.scatter(1, likeliest, -math.inf).logsumexp(dim=1, keepdim=True)
    return (log_p - torch.log1p(-log_p.exp())).scatter(1, likeliest, top - rest)


class _WholeSplit:
    def __init__(self, predictions: Tensor, targets: Tensor, job: Job) -> None:
        self._outputs, self._numbers = predictions.double(), targets.double()
        scores, targets = self._outputs, targets.round().long()
        if not predictions.is_floating_point() and targets.shape[1:] == (1,):
            # They are the predicted classes themselves.
            classes = max(2, 1 + int(max(predictions.max(), targets.max())))
            scores = torch.nn.functional.one_hot(predictions[:, 0].long(), classes).double()
            targets = targets[:, 0]
        single_label = targets.ndim == 1
        # A user's task may give probabilities. Decide that once for the whole split: torchmetrics
        # would decide for each batch.
        are_probabilities = not job.task.built_in and bool(((scores >= 0) & (scores <= 1)).all())
        self._order = scores
        if not are_probabilities or (single_label and (scores.sum(dim=1) - 1).abs().max() > 0.02):
            self._order = _log_odds(scores) if single_label else scores
            scores = scores.softmax(dim=1) if single_label else scores.sigmoid()
        self._all_scores, width = scores, scores.shape[1]
        self._guesses = scores.argmax(dim=1) if single_label else (scores > 0.5).long()
        self._kind: dict[str, Any] = {"task": "multilabel", "num_labels": width}
        if width == 1 + single_label:
            self._kind, scores = {"task": "binary"}, scores[:, -1]
            self._guesses, targets = self._guesses.flatten(), targets.flatten()
        elif single_label:
            self._kind = {"task": "multiclass", "num_classes": width}
        self._scores, self._targets = scores, targets

    def _ranks(self, binary: bool) -> Tensor:
        """Numbers in [0, 1] that are in the order of the exact probabilities.

        A metric of ranking takes these, since the probabilities of large logits all round to 1.
        """
        distinct, ranks = self._order.unique(return_inverse=True)
        scaled: Tensor = ranks.double() / len(distinct)
        return scaled[:, -1] if binary else scaled

    def by_name(self, name: str) -> float:
        from torchmetrics import functional as f

        if name in REGRESSION_METRICS:
            return self._of_numbers(name)
        guesses, truth, kind = self._guesses, self._targets, self._kind
        if truth.min() < 0 or (kind["task"] != "multiclass" and truth.max() > 1):
            raise _unsuitable(name, "classes as its targets")
        if name in ("auroc", "average_precision"):
            # The mean over the classes that have examples on both sides.
            each = getattr(f, name)(
                self._ranks(kind["task"] == "binary"), truth, average="none", **kind
            ).reshape(-1)
            members = truth.reshape(len(truth), -1).sum(dim=0)
            if kind["task"] == "multiclass":
                members = truth.bincount(minlength=kind["num_classes"])
            return float(each[(members > 0) & (members < len(truth))].double().mean())
        if name == "balanced_acc":
            if truth.ndim > 1:
                raise _unsuitable(name, "one class for each example")
            classes = kind.get("num_classes", 2)
            each = f.recall(guesses, truth, "multiclass", num_classes=classes, average="none")
            return float(each[truth.unique()].double().mean())
        if name == "mcc":
            return float(f.matthews_corrcoef(guesses, truth, **kind))
        function = getattr(f, {"f1": "f1_score", "acc": "accuracy"}.get(name, name))
        return float(
            function(guesses, truth, average="micro" if name == "acc" else "macro", **kind)
        )

    def _of_numbers(self, name: str) -> float:
        """The mean over the outputs."""
        from torchmetrics import functional as f

        if self._outputs.shape != self._numbers.shape:
            raise _unsuitable(name, "numbers as its targets, not classes")
        functions: dict[str, Any] = {
            "r2": f.r2_score,
            "rmse": lambda ours, theirs: f.mean_squared_error(ours, theirs, squared=False),
            "mae": f.mean_absolute_error,
            "pearson": f.pearson_corrcoef,
            "spearman": f.spearman_corrcoef,
        }
        columns = zip(self._outputs.T, self._numbers.T, strict=True)
        return fmean(float(functions[name](a.contiguous(), b.contiguous())) for a, b in columns)

    def by_target(self, part: Part) -> float:
        """Call a metric that is given by its `_target_`.

        torchmetrics' classification metrics get probabilities. Others get the task's outputs.
        """
        metric = parts.function(part, arguments=2)
        kind, given = type(metric), (self._outputs.squeeze(1), self._numbers.squeeze(-1))
        if kind.__module__.startswith("torchmetrics.classification"):
            binary = kind.__name__.startswith("Binary")
            given = (self._scores if binary else self._all_scores, self._targets)
            # Fixed thresholds are probabilities.
            if _OF_RANKING.search(kind.__name__) and getattr(metric, "thresholds", None) is None:
                given = (self._ranks(binary), self._targets)
        try:
            return float(metric(*given))
        except (ValueError, RuntimeError, TypeError) as error:
            raise ConfigError(
                f"metrics holds {part.target}, which gave no single number: {first_line(error)}",
                "Check its keys, such as num_classes and average.",
            ) from None
