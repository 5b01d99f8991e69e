"""Whether a job's metrics, sampler, class weights and durations suit its data."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from runner.base.errors import ConfigError
from runner.base.seeding import reseed
from runner.config.job import Job
from runner.config.metrics import (
    CLASSIFICATION_METRICS,
    MULTILABEL_METRICS,
    REGRESSION_METRICS,
    TOP_K,
)
from runner.data.labels import targets_in
from runner.data.splits import Data, Split
from runner.schedules.config import counts_epochs
from runner.tasks import classification, multilabel, regression
from runner.training.build_parts import class_counts

_SUITED: dict[Any, tuple[str, ...]] = {
    classification: CLASSIFICATION_METRICS,
    multilabel: MULTILABEL_METRICS,
    regression: REGRESSION_METRICS,
}
_SAMPLED = 64


def check_data(job: Job, data: Data) -> None:
    trainer = job.trainer
    weighted = bool(job.task.built_in) and job.task.keys.get("class_weights") == "balanced"
    if job.streams:
        _check_stream(job, weighted)
    if weighted:
        class_counts(job, data, "task.class_weights")
    if trainer.sampler == "balanced":
        if data.train.targets.numel() != len(data.train):
            raise ConfigError(
                "trainer.sampler=balanced needs one class for each example.",
                "Return 'weights' with the data, and use trainer.sampler=weights.",
            )
        class_counts(job, data, "trainer.sampler")
    if trainer.sampler == "weights" and data.weights is None:
        raise ConfigError(
            f"trainer.sampler=weights, but {job.data} returns no 'weights'.",
            "Return one for each training example, or use trainer.sampler=balanced.",
        )
    if job.task.built_in is multilabel and not data.train.collate:
        some = targets_in(data.train.dataset, _sampled_rows(data.train))
        if len(odd := some[(some < 0) | (some > 1)]):
            raise ConfigError(
                f"task=multilabel needs targets of 0 or 1, and the data has {odd[0].item():g}.",
                "Write 1 where a label holds, and 0 elsewhere.",
            )
    hold_out = "Return a 'val'." if job.streams else "Hold one out: trainer.val_fraction=0.1."
    if trainer.watches and trainer.monitor.startswith("val/") and not data.val:
        raise ConfigError(
            f"trainer.monitor={trainer.monitor}, but the run has no val split.", hold_out
        )
    if job.metrics and not (data.val or data.test):
        raise ConfigError("metrics are of held-out splits, and the run has none.", hold_out)
    _check_metrics(job, data)


def _check_stream(job: Job, weighted: bool) -> None:
    trainer = job.trainer
    if not trainer.max_steps:
        raise ConfigError(
            "The data is a stream, so the run needs a length.",
            "Add trainer.max_steps=1000, or a number of tokens: trainer.max_steps=5Mtok.",
        )
    durations = (trainer.eval_every, trainer.checkpoint_every, trainer.keep_checkpoints)
    if counts_epochs((durations, *(each.keys for each in job.schedulers))):
        raise ConfigError(
            "The data is a stream, which has no epochs, but a duration or a schedule counts them.",
            "Give it in updates, tokens or a share of the run.",
        )
    if trainer.sampler or weighted:
        raise ConfigError(
            "The data is a stream, so its examples cannot be counted or drawn.",
            "Leave out trainer.sampler, and give task.class_weights as numbers.",
        )


def _check_metrics(job: Job, data: Data) -> None:
    named = [name for name, part in job.metrics.items() if not part]
    suited = _SUITED.get(job.task.built_in)
    for name in named:
        if suited and ("top5" if TOP_K.fullmatch(name) else name) not in suited:
            raise ConfigError(
                f"metrics holds {name}, which is not a metric of {job.task}.",
                f"Use: {', '.join(suited)}.",
            )
    ranked = [name for name in named if name in ("auroc", "average_precision")]
    if ranked and job.task.built_in is classification and not data.train.collate:
        for name, split in (("val", data.val), ("test", data.test)):
            if split and len(set(split.targets.unique().tolist()) - {job.ignored_target}) < 2:
                raise ConfigError(
                    f"metrics holds {ranked[0]}, but {name} has examples of one class only.",
                    f"Raise trainer.{name}_fraction, or return a '{name}' with every class.",
                )


def _sampled_rows(split: Split) -> torch.Tensor:
    return split.rows[:: -(-len(split) // _SAMPLED)]


def tokens_in(split: Split) -> int:
    """The number of tokens in each example, judged from a sample of the split."""
    reseed("inspect")
    lengths = {_length(split.dataset[row]) for row in _sampled_rows(split).tolist()}
    if len(lengths) > 1 or not all(lengths):
        problem = "differ in length" if all(lengths) else "are not sequences of token ids"
        raise ConfigError(
            f"A duration is given in tokens, but the data's examples {problem}.",
            "Give it in updates, or pack the text into examples of one length.",
        )
    return lengths.pop()


def _length(item: Any) -> int:
    with suppress(TypeError, KeyError, ValueError, IndexError, RuntimeError):
        ids = item["input_ids"] if isinstance(item, Mapping) else item
        ids = torch.as_tensor(ids[0] if isinstance(item, list | tuple) else ids)
        if ids.ndim == 1 and not ids.is_floating_point():
            padded = isinstance(item, Mapping) and "attention_mask" in item
            return int(sum(item["attention_mask"])) if padded else len(ids)
    return 0
