"""`scheduler=torch`: the rates of a class from `torch.optim.lr_scheduler`."""

import inspect
import math
import pkgutil
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from runner.base.errors import ConfigError, UnknownKeyError, suggest
from runner.base.metrics import direction, unknown_direction
from runner.schedules.curve_base import ScheduleParams, Shape
from runner.schema.keys import Text

_LENGTHS = ("total_steps", "T_max", "T_0", "num_training_steps")
# A value that no scheduler would choose, to tell whether it has set the momentum.
_UNSET = 0.123456789
_STEPS_TRIED = 20_000


class Torch(Shape):
    """Reads the rates off a torch scheduler that drives a dummy optimizer."""

    def __init__(
        self,
        params: ScheduleParams,
        name: Text,
        args: dict[Text, Any] | None = None,
        monitor: Text = "val/loss",
    ) -> None:
        from torch.optim.lr_scheduler import ReduceLROnPlateau

        self._params, self._name, self._kind = params, name, _find(name)
        self._unit = params.steps_per_epoch if params.by_epoch else 1
        self._length = -(-params.length // self._unit)
        self._arguments = self._with_defaults(dict(args or {}))
        if inspect.isclass(self._kind) and issubclass(self._kind, ReduceLROnPlateau):
            self.monitors = (monitor,)
            if not self._arguments.setdefault("mode", direction(monitor)):
                raise unknown_direction("scheduler.monitor", monitor, "scheduler.args.mode")
        self._rewind()
        # Find a bad argument now rather than hours into the run.
        rates = {self(n * self._unit) for n in range(min(self._length, _STEPS_TRIED))}
        if len(rates) == 1 and 1 < self._length <= _STEPS_TRIED and not self.monitors:
            unit = "epochs" if params.by_epoch else "updates"
            params.warnings.append(
                f"scheduler.name={name} never changes the rate in this run. Its arguments count "
                f"{unit}, of which there are {self._length:,}."
            )
        if "max_lr" in (args or {}):
            params.warnings.append("scheduler.args.max_lr takes the place of optimizer.lr.")

    def __call__(self, t: int) -> float:
        return float(self._group_at(t)["lr"])

    def momentum(self, t: int) -> float | None:
        momentum = self._group_at(t)["momentum"]
        return None if momentum == _UNSET else float(momentum)

    def observe(self, step: int, metrics: Mapping[str, float]) -> None:
        if self.monitors and step < self._params.length:
            self._scheduler.step(metrics[self.monitors[0]])

    def _group_at(self, t: int) -> dict[str, Any]:
        wanted = 0 if self.monitors else min(t // self._unit, self._length - 1)
        if wanted < self._position:
            self._rewind()
        while self._position < wanted:
            with warnings.catch_warnings(), self._as_config_error():
                warnings.filterwarnings("ignore", ".*before `optimizer.step")
                self._scheduler.step()
            self._position += 1
        if not 0 <= (rate := self._group["lr"]) < math.inf:
            raise ConfigError(
                f"scheduler.name={self._name} gave the rate {rate} at step {t + 1:,}.",
                "Check scheduler.args.",
            )
        return self._group

    def _rewind(self) -> None:
        import torch

        optimizer = torch.optim.SGD([torch.zeros(1)], self._params.peak, momentum=_UNSET)
        with self._as_config_error():
            self._scheduler = self._kind(optimizer, **self._arguments)
        self._group, self._position = optimizer.param_groups[0], 0

    @contextmanager
    def _as_config_error(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, ArithmeticError) as error:
            if "." in self._name and not isinstance(error, TypeError | ValueError):
                raise
            raise ConfigError(
                f"scheduler.name={self._name} fails with these arguments in a run of "
                f"{self._length:,}: {error}",
                "Correct scheduler.args.",
            ) from None

    def _with_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        for key, value in given.items():
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, str) and re.fullmatch(r"[\d.]+ *(%|ep\w*)", item):
                    raise ConfigError(
                        f"scheduler.args.{key} holds {item}, but {self._name} knows no units.",
                        "Give a plain number. With scheduler.interval=epoch, it counts epochs.",
                    )
        parameters = list(inspect.signature(self._kind).parameters.values())[1:]
        names = [parameter.name for parameter in parameters]
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            for key in given.keys() - names:
                raise UnknownKeyError(f"scheduler.args.{key}", given[key], names, self._name)
        ours = {"max_lr": self._params.peak, **dict.fromkeys(_LENGTHS, self._length)}
        if "epochs" in given:
            del ours["total_steps"]
        return {name: ours[name] for name in names if name in ours} | given


def _find(name: str) -> Any:
    from torch.optim import lr_scheduler

    if "." not in name and name not in lr_scheduler.__all__:
        raise ConfigError(
            f"scheduler.name={name} is not in torch.optim.lr_scheduler.",
            suggest(name, lr_scheduler.__all__) or "Give one of its classes, or a dotted path.",
        )
    try:
        return pkgutil.resolve_name(name) if "." in name else getattr(lr_scheduler, name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"scheduler.name={name} was not found: {error}.", "Check it.") from None
