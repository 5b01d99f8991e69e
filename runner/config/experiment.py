"""When two jobs are the same experiment. roles.py says what each key counts for."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from runner.base.errors import show
from runner.config.job import Job
from runner.config.roles import EXAMPLES, Role, keys_with
from runner.schedules.phases import Phase
from runner.schedules.pieces import Piece
from runner.schedules.units import Duration, Rate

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
    timeline, folder = job.timeline, job.origin.folder
    per_epoch, scheduler = timeline.steps_per_epoch, job.scheduler
    length = scheduler.shared.length.steps(timeline.total_steps, per_epoch)

    values: dict[str, Any] = {"seed": job.seed, "lr_scale": job.lr_scale}
    for part in job.parts:
        values.update(flatten({"_target_": part.target, **part.keys}, f"{part.path}."))
    values.update(flatten(vars(scheduler.shared), "scheduler."))
    for group in job.param_groups.values():
        values.update(flatten(vars(group.keys), f"{group.path}."))
        if group.scheduler:
            values.update(flatten(vars(group.scheduler.shared), f"{group.path}.scheduler."))
    for name, value in vars(job.trainer).items():
        if f"trainer.{name}" not in _LEFT_OUT:
            values[f"trainer.{name}"] = value
    if scheduler.has_own_rates:
        del values["optimizer.lr"]
    if scheduler.kind == "adafactor":
        del values["lr_scale"]
    values |= {"branch_from": job.branch_from, EXAMPLES: job.examples}
    values["processes"] = job.processes

    spelled = {key: _spell(value) for key, value in values.items()}
    values = {key: _resolve(value, length, per_epoch) for key, value in values.items()}
    values |= dict.fromkeys(keys_with(Role.LENGTH), timeline.total_steps)
    values |= dict.fromkeys(keys_with(Role.UPDATE_SIZE), timeline.examples_per_update)
    values["scheduler.length"] = length
    values["trainer.eval_every"] = timeline.between_evaluations(job.trainer.eval_every)
    resolved = {key: json.dumps(value, default=str) for key, value in values.items()}
    if folder:
        # A key set to ${hydra:runtime.output_dir} does not make every run unique.
        for texts in (spelled, resolved):
            texts.update({key: text.replace(folder, "RUN") for key, text in texts.items()})
    return Experiment(spelled, resolved)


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
