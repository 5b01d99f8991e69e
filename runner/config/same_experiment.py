"""When two jobs are the same experiment. key_roles.py says what each key counts for."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from runner.base.errors import show
from runner.config.job import Job
from runner.config.key_roles import EXAMPLES, Role, keys_with
from runner.config.param_groups import LAYER_DECAY
from runner.config.secrets import identify
from runner.config.sections import TrainerKeys
from runner.schedules.piecewise_constant import Piece
from runner.schedules.sequential import Phase
from runner.schedules.units import Duration, Rate, StepsFromTokens

_LEFT_OUT = {*keys_with(Role.FREE | Role.ROUNDING)} - {*keys_with(Role.UPDATE_SIZE)}


@dataclass(frozen=True)
class Experiment:
    # Each key's value as one would type it.
    spelled: dict[str, str]
    # The same keys, equal wherever two spellings mean the same.
    resolved: dict[str, str]

    @property
    def identity(self) -> str:
        return json.dumps(self.resolved, sort_keys=True)

    def changes(self, new: "Experiment") -> dict[str, str]:
        """For each key that makes `new` another experiment, `old -> new`."""
        keys = [
            key
            for key in {**self.resolved, **new.resolved}
            if self.resolved.get(key) != new.resolved.get(key)
        ]
        # Leave out what follows from another change: a warmup of 5% in a longer run,
        # or the keys that come with another schedule.
        keys = [key for key in keys if self.spelled.get(key) != new.spelled.get(key)] or keys
        swapped = tuple(key.removesuffix("_target_") for key in keys if key.endswith("._target_"))
        return {
            key: f"{self.spelled.get(key, 'not set')} -> {new.spelled.get(key, 'not set')}"
            for key in keys
            if key.endswith("._target_") or not key.startswith(swapped)
        }


def experiment_of(job: Job) -> Experiment:
    timeline, per_epoch = job.timeline, job.timeline.steps_per_epoch
    values: dict[str, Any] = {"seed": job.seed, "lr_scale": job.lr_scale}
    for part in job.parts:
        values.update(flatten({"_target_": part.target, **part.keys}, f"{part.path}."))
    values.update(flatten(vars(job.scheduler.shared), "scheduler."))
    for group in job.param_groups.values():
        values.update(flatten(vars(group.keys), f"{group.path}."))
        if group.scheduler:
            values.update(flatten(vars(group.scheduler.shared), f"{group.path}.scheduler."))
    for name, value in vars(job.trainer).items():
        if f"trainer.{name}" not in _LEFT_OUT:
            values[f"trainer.{name}"] = value
    if not job.trainer.watches:
        values |= {"trainer.monitor": TrainerKeys.monitor, "trainer.monitor_mode": None}
    if job.layer_decay:
        values[f"param_groups.{LAYER_DECAY}.factor"] = job.layer_decay
    for key in (*_usual_averaging_keys(job), *_unused_rate_keys(job)):
        del values[key]
    own_parts = [part.path for part in job.parts if not part.built_in]
    for key in keys_with(Role.DATA_RULE):
        if not within(key, own_parts):
            values.pop(key, None)
    values |= {"branch_from": job.branch_from, EXAMPLES: job.examples, "processes": job.processes}
    if job.origin.uses_own_folder and job.origin.folder:
        # A key set to ${hydra:runtime.output_dir} does not make every run unique.
        for key in values.keys() & job.origin.formulas.keys():
            values[key] = _without_folder(values[key], job.origin.folder)

    spelled = {key: _spell(value) for key, value in values.items()}
    if variables := job.origin.environment:
        spelled = identify(spelled, variables, by_value=False)
        values = identify(values, variables, by_value=True)
    # A share is of the length of the schedule that it stands in.
    lengths = {
        f"{each.part.path}.": each.shared.length.steps(timeline.total_steps, per_epoch)
        for each in job.schedulers
    }
    for key, value in values.items():
        whole = next((n for path, n in lengths.items() if key.startswith(path)), None)
        values[key] = _resolve(value, whole or timeline.total_steps, per_epoch)
    values |= {f"{path}length": length for path, length in lengths.items()}
    values |= dict.fromkeys(keys_with(Role.LENGTH), timeline.total_steps)
    values |= dict.fromkeys(keys_with(Role.UPDATE_SIZE), timeline.examples_per_update)
    values["trainer.eval_every"] = timeline.between_evaluations(job.trainer.eval_every)
    return Experiment(spelled, {k: json.dumps(value, default=str) for k, value in values.items()})


def _usual_averaging_keys(job: Job) -> Iterator[str]:
    """These set a run apart only where they are turned off, and the run averages its weights."""
    ema = job.trainer.ema is not None
    schedule_free = any("schedulefree" in p.target.lower().replace("_", "") for p in job.optimizers)
    if job.trainer.ema_bias_correction or not ema:
        yield "trainer.ema_bias_correction"
    if job.trainer.recompute_batch_norm or not (ema or schedule_free):
        yield "trainer.recompute_batch_norm"


def _unused_rate_keys(job: Job) -> Iterator[str]:
    """The keys that set a rate which no parameter of this job uses."""
    scheduler, groups = job.scheduler, job.param_groups.values()
    drawn = [group for group in groups if group.scheduler and not group.scheduler.has_own_rates]
    # Under Adafactor, a group with a curve of its own may still take its peak from the run's.
    borrowed = any(g.peak(1) != g.peak(2) for g in drawn) and scheduler.kind == "adafactor"
    if scheduler.has_own_rates and not borrowed:
        yield "optimizer.lr"
    if all(each.kind == "adafactor" for each in job.schedulers):
        yield "lr_scale"
    for group in groups:
        if group.optimizer and (group.keys.lr or (group.scheduler and group not in drawn)):
            yield f"{group.path}.optimizer.lr"


def _without_folder(value: Any, folder: str) -> Any:
    if isinstance(value, list | tuple):
        return [_without_folder(item, folder) for item in value]
    if isinstance(value, dict):
        return {key: _without_folder(item, folder) for key, item in value.items()}
    # Only as a whole path: /runs/a must not match in /runs/a.npz.
    return re.sub(re.escape(folder) + "(?![^/])", "RUN", value) if isinstance(value, str) else value


def list_changes(changes: Mapping[str, str]) -> str:
    return "\n".join(f"  {key}: {change}" for key, change in changes.items())


def within(key: str, names: Iterable[str]) -> bool:
    """Whether `key` is one of `names`, or lies in a section that is."""
    return any(key == name or key.startswith(f"{name}.") for name in names)


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _spell(value: Any) -> str:
    if isinstance(value, StepsFromTokens):
        return value.text
    if isinstance(value, tuple) and value and isinstance(value[0], Piece):
        return ", ".join(piece.text for piece in value)
    return show(value).removesuffix(".0") if isinstance(value, float) else show(value)


def _resolve(value: Any, length: int, per_epoch: int) -> Any:
    if isinstance(value, Duration):
        return value.steps(length, per_epoch)
    if isinstance(value, Rate):
        return value.amount and [value.amount, value.of_peak]
    if isinstance(value, Piece):
        return [value.rate, _resolve(value.until, length, per_epoch)]
    if isinstance(value, Phase):
        # Shares are of the phase's own length, so only their ratios are compared.
        keys = {key: _resolve(item, 10**9, per_epoch) for key, item in value.keys.items()}
        return [_resolve([value.length, value.peak], length, per_epoch), keys]
    if isinstance(value, list | tuple):
        return [_resolve(item, length, per_epoch) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
