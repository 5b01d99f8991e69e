"""A `scheduler` section, and the schedule that it describes."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from runner.base.errors import ConfigError, show
from runner.schedules.curve_base import LengthError
from runner.schedules.curves import linear
from runner.schedules.piecewise_constant import Piece
from runner.schedules.schedule import MakeShape, Schedule, SharedKeys, user_shape
from runner.schedules.sequential import Phase
from runner.schedules.units import Duration, PositiveDurationKey, RateKey
from runner.schema import targets
from runner.schema.builtin_options import expand_name
from runner.schema.keys import keys_of, read_keys, read_value
from runner.schema.parts import Part, read_part

# The shared keys that these schedules support. The others support all five.
_SUPPORTED_KEYS = {"adafactor": (), "sequence": ("length",), "torch": ("length", "interval")}
_NAMED_FOR_THEIR_RISE = ("one_cycle", "constant_with_warmup", "warmup_linear")


@dataclass(frozen=True)
class SchedulerConfig:
    part: Part
    shared: SharedKeys

    @property
    def keys(self) -> dict[str, Any]:
        return {**vars(self.shared), **self.part.keys}

    @property
    def kind(self) -> str | None:
        """The built-in shape's name."""
        return self.part.kind

    @property
    def has_own_rates(self) -> bool:
        return self.kind in ("piecewise", "adafactor")

    @property
    def cycles_momentum(self) -> bool:
        phases = self.part.keys["phases"] if self.kind == "sequence" else ()
        return any(keys.get("cycle_momentum") for keys in (self.keys, *(p.keys for p in phases)))

    def bind(
        self, peak: float, total_steps: int, steps_per_epoch: int, scale: float = 1, offset: int = 0
    ) -> Schedule:
        if self.kind == "piecewise":
            peak = max(piece.rate for piece in self.part.keys["spec"])
        try:
            shape = self._make_shape()
            return Schedule(shape, self.shared, peak, total_steps, steps_per_epoch, scale, offset)
        except ConfigError as error:
            # Errors say `scheduler.warmup`. For a group's or a phase's schedule, put in its path.
            path = f"{self.part.path}."
            error.args = (re.sub(r"(?<![\w.])scheduler\.", lambda _: path, str(error)),)
            raise

    def check_without_data(self, lr: float, max_steps: int | None) -> None:
        """Find the mistakes that depend neither on the number of examples nor on others' code."""
        scheduler = self
        if self.kind in (None, "torch"):
            # Any shape serves to check the shared keys.
            scheduler = replace(self, part=Part(self.part.path, "", {}, linear))
        with suppress(LengthError):
            scheduler.bind(lr, total_steps=10**15, steps_per_epoch=1)
        if max_steps and not counts_epochs(self.keys):
            scheduler.bind(lr, max_steps, steps_per_epoch=1)

    def _make_shape(self) -> MakeShape:
        if self.part.built_in:
            return partial(self.part.built_in, **self.part.keys)
        return user_shape(targets.function(self.part, arguments=1), self.part.target)


def read_scheduler(path: str, values: Any) -> SchedulerConfig:
    names = keys_of(SharedKeys)
    part = read_part(path, values, shared=names, group="scheduler")
    given = {name: values[name] for name in names if name in values}
    shared = SharedKeys(**read_keys(SharedKeys, given, f"{path}."))
    supported = _SUPPORTED_KEYS.get(part.kind or "", names)
    for name, value in vars(shared).items():
        unset = value == getattr(SharedKeys, name) or getattr(value, "amount", None) == 0
        if name not in supported and not unset:
            raise ConfigError(
                f"{path}.{name}={value} is not supported by scheduler={part.name}.",
                "Give it to a phase." if part.name == "sequence" else "Remove it.",
            )
    if part.kind == "sequence":
        listed = part.keys["phases"]
        part.keys["phases"] = tuple(
            _read_phase(f"{path}.phases.{index}", phase, index == 0, index == len(listed) - 1)
            for index, phase in enumerate(listed)
        )
    return SchedulerConfig(part, shared)


def _read_phase(path: str, values: dict[str, Any], first: bool, last: bool) -> Phase:
    if "name" not in values or (not last and "length" not in values):
        missing = "length" if "name" in values else "name"
        raise ConfigError(f"{path} has no {missing}.", "Write it like {name:cosine,length:20%}.")
    own = {key: value for key, value in values.items() if key not in ("length", "peak")}
    if own["name"] in tuple(_SUPPORTED_KEYS) or "_target_" in own:
        raise ConfigError(
            f"{path}={show(values)} cannot be a phase.", "Name a built-in curve, such as cosine."
        )
    scheduler = read_scheduler(path, expand_name("scheduler", path, own))
    usual = scheduler.shared.warmup
    if usual.amount and not (first or "warmup" in values or own["name"] in _NAMED_FOR_THEIR_RISE):
        raise ConfigError(
            f"{path} would drop the rate and warm up again, as {own['name']} usually does.",
            f"Add warmup:0 to that phase, or warmup:{usual} if that is meant.",
        )
    return Phase(
        length=read_value(PositiveDurationKey | None, values.get("length"), f"{path}.length"),
        peak=read_value(RateKey, values.get("peak", "100%"), f"{path}.peak"),
        bind=scheduler.bind,
        keys={"_target_": scheduler.part.target, **scheduler.keys},
        text=show(values),
    )


def counts_epochs(value: Any) -> bool:
    if isinstance(value, Phase | Piece):
        value = vars(value)
    if isinstance(value, dict):
        implied = value.get("interval") == "epoch" or value.get("cycles", 1) is None
        return implied or counts_epochs(tuple(value.values()))
    if isinstance(value, tuple):
        return any(map(counts_epochs, value))
    return isinstance(value, Duration) and value.unit == "epoch"
