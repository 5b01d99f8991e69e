"""Checks of a job that need its data or its `_target_`s, but no built model."""

from dataclasses import replace
from importlib.util import find_spec

from runner.base.errors import ConfigError
from runner.config.job import Job, Notice
from runner.config.no_effect_warnings import notices
from runner.config.param_groups import traits
from runner.config.token_durations import counts_tokens
from runner.data.labels import refuse_void_label
from runner.data.splits import Data
from runner.schedules.group_schedules import Schedules
from runner.schema import targets
from runner.tasks import IGNORED_TARGET, classification, logged_by, text_labels
from runner.training.build_parts import FROM_DATA, holds_tokens
from runner.training.checks.data import check_data, tokens_in
from runner.training.early_stopping import require_monitor_among
from runner.training.shared_services import Services


def check_job(job: Job, services: Services) -> Job:
    """Check the job, and return it with its number of examples, its steps and its warnings."""
    job, data = sized(job, services), services.data(job)
    _check_model_fits_data(job, data)
    job = replace(job, data_fingerprint=data.fingerprint)
    _check_void_label(job, data)
    check_data(job, data)
    needed = job.timeline.examples_per_update
    if job.trainer.drop_last and not job.streams and len(data.train) < needed:
        raise ConfigError(
            f"trainer.drop_last=true leaves no update: one takes {needed:,} examples, "
            f"and there are {len(data.train):,}.",
            "Lower trainer.batch_size, or leave that key out.",
        )
    schedules = job.schedules()
    _check_monitors(job, schedules, data)
    warnings = [*data.warnings, *_channel_axis(job, data)]
    found = (*notices(job, schedules, data.given), *map(Notice, warnings))
    return replace(job, steps=range(1, schedules.main.end + 1), notices=found)


def data_warnings(job: Job, data: Data) -> list[str]:
    """All of them, for the run's summary."""
    return [*data.printed_warnings, *data.warnings, *_channel_axis(job, data)]


def sized(job: Job, services: Services) -> Job:
    """The job with its number of examples, and with durations in tokens converted to updates."""
    _check_targets(job)
    data = services.data(job)
    tokens = job.tokens or (tokens_in(data.train) if counts_tokens(job.config) else None)
    return job.sized(0 if data.stream else len(data.train), tokens)


def _check_targets(job: Job) -> None:
    """Check each `_target_` and its arguments, without calling it."""
    targets.check(job.data)
    targets.check(job.model, supplied=FROM_DATA)
    targets.missing_arguments(job.task)
    for part in filter(None, job.metrics.values()):
        if "y_true" in targets.missing_arguments(part):
            raise ConfigError(
                f"metrics holds {part.target}, which takes the truth first.",
                "Use one of our names, torchmetrics', or a function of (predictions, targets).",
            )
    for part in job.callbacks.values():
        targets.check(part)
    for part in job.optimizers:
        targets.check(part, positional=1)
        if job.sharded and traits(part).needs_whole:
            raise ConfigError(
                f"{part} needs whole tensors, and trainer.parallel=fsdp keeps slices.",
                "Use trainer.parallel=ddp, or another optimizer.",
            )
        if (package := traits(part).package) and not find_spec(package):
            raise ConfigError(
                f"{part} needs a package that is not installed.",
                f"Install it: python -m pip install {package}",
            )


def _check_model_fits_data(job: Job, data: Data) -> None:
    """Check that a built-in model and task can take the data's shapes and types."""
    model = job.model
    built_in = model.built_in and job.task.built_in
    if not built_in or data.train.collate or model.name == "pretrained":
        return
    if data.label_names:
        raise text_labels(job.task.name)
    inputs, target = data.example(0, "input_shape"), data.example(1, "num_classes")
    has = (
        f"the data has {str(inputs.dtype).removeprefix('torch.')} inputs of shape "
        f"{tuple(inputs.shape)} and targets of shape {tuple(target.shape)}"
    )
    if model.name == "gpt" and not holds_tokens(data):
        raise ConfigError(
            f"{model} takes token ids of shape (length,) and targets of that shape, but {has}.",
            "Use data=text, or another model.",
        )
    if model.name != "gpt" and job.task.built_in is classification and target.numel() > 1:
        raise ConfigError(
            f"{model} gives one class for each example, for a target of shape (), but {has}.",
            "Use model=gpt for text, task=multilabel for labels, or task=regression for numbers.",
        )
    if job.task.built_in is classification and target.is_floating_point():
        raise ConfigError(
            f"{job.task} needs integer targets, but the data's are {target.dtype}.",
            "Make them integers, or use task=regression to predict numbers.",
        )


def _check_void_label(job: Job, data: Data) -> None:
    """Where the model's classes are counted from the data's labels."""
    if job.task.built_in is not classification or job.task.keys["void_is_class"]:
        return
    named = targets.parameters(job.model) or {}
    if "num_classes" not in named or "num_classes" in job.model.keys:
        return
    # A language model's targets are token ids, which may lie anywhere in its vocabulary.
    if not (data.example(1, "num_classes").is_floating_point() or holds_tokens(data)):
        refuse_void_label(data.labels - {job.ignored_target, IGNORED_TARGET})


def _channel_axis(job: Job, data: Data) -> list[str]:
    """Catch data that seems to have its channels last: more channels than positions."""
    keys, kind = job.model.keys, job.model.kind
    if not kind or keys.get("channel_axis", "none") or data.train.collate:
        return []
    shape = keys.get("input_shape") or tuple(data.example(0, "input_shape").shape)
    signal = len(shape) == 2 and kind != "resnet"
    # The models recognise an image with up to four channels last by themselves.
    if not (signal or (len(shape) == 3 and shape[-1] > 4)) or shape[0] <= shape[-1]:
        return []
    problem = f"{job.model} would take inputs of shape {shape} as {shape[0]} channels."
    fix = f"For {shape[-1]}, add model.channel_axis=last. To confirm, add model.channel_axis=first."
    # A stored run that is older than the key must go on as it began.
    if 2 * shape[-1] < shape[0] and shape[-1] <= 16 and "channel_axis" in job.config["model"]:
        raise ConfigError(problem, fix)
    return [f"{problem}\n{fix}"]


def _check_monitors(job: Job, schedules: Schedules, data: Data) -> None:
    """Check that the monitored metrics will be logged.

    A user's task or callback may log anything, so theirs are checked at the first evaluation.
    """
    if job.callbacks:
        return
    for monitor in schedules.monitors:
        if monitor.startswith("val/") and not data.val:
            raise ConfigError(
                f"scheduler.monitor={monitor}, but the run has no val split.",
                "Hold one out (trainer.val_fraction=0.1), or use scheduler.monitor=train/loss.",
            )
    if job.task.built_in:
        schedules.require_monitors_among(names := logged_by(job.task.name, job.metrics))
        require_monitor_among(job.trainer, names)
