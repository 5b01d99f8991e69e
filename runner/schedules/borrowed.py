"""Rates that others choose: Adafactor, or one of torch's schedulers."""

import inspect
import math
import pkgutil
import warnings
from collections.abc import Mapping
from typing import Annotated, Any

from runner.errors import ConfigError, UnknownKeyError, closest
from runner.keys import Text, mapping
from runner.metrics import direction
from runner.schedules.span import Shape, Span

_LENGTHS = ("total_steps", "T_max", "T_0", "num_training_steps")
# A value that no scheduler would choose, to tell whether it has set the momentum.
_UNSET = 0.123456789


class Adafactor(Shape):
    """No curve: the optimizer's relative step sets the rate."""

    left_to_optimizer = True

    def __init__(self, span: Span) -> None:
        pass

    def __call__(self, t: int) -> float:
        return math.nan


class Torch(Shape):
    """Reads the rates off a torch scheduler that drives an optimizer with nothing in it."""

    def __init__(
        self,
        span: Span,
        name: Text,
        args: Annotated[Mapping[str, Any] | None, mapping] = None,
        monitor: Text = "val/loss",
    ) -> None:
        from torch.optim.lr_scheduler import ReduceLROnPlateau

        self._span, self._name, self._kind = span, name, _find(name)
        self._unit = span.steps_per_epoch if span.by_epoch else 1
        self._length = -(-span.length // self._unit)
        self._arguments = self._filled(dict(args or {}))
        if inspect.isclass(self._kind) and issubclass(self._kind, ReduceLROnPlateau):
            self.monitors = (monitor,)
            self._arguments.setdefault("mode", direction(monitor) or "min")
        self._rewind()

    def __call__(self, t: int) -> float:
        return float(self._group_at(t)["lr"])

    def momentum(self, t: int) -> float | None:
        momentum = self._group_at(t)["momentum"]
        return None if momentum == _UNSET else float(momentum)

    def observe(self, step: int, metrics: Mapping[str, float]) -> None:
        if self.monitors and step < self._span.length:
            self._scheduler.step(metrics[self.monitors[0]])

    def _group_at(self, t: int) -> dict[str, Any]:
        wanted = 0 if self.monitors else min(t // self._unit, self._length - 1)
        if wanted < self._position:
            self._rewind()
        while self._position < wanted:
            with warnings.catch_warnings():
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

        optimizer = torch.optim.SGD([torch.zeros(1)], self._span.peak, momentum=_UNSET)
        try:
            self._scheduler = self._kind(optimizer, **self._arguments)
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"scheduler.name={self._name} refuses its arguments: {error}",
                "Correct scheduler.args.",
            ) from None
        self._group, self._position = optimizer.param_groups[0], 0

    def _filled(self, given: dict[str, Any]) -> dict[str, Any]:
        parameters = list(inspect.signature(self._kind).parameters.values())[1:]
        names = [parameter.name for parameter in parameters]
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            for key in given.keys() - names:
                raise UnknownKeyError(f"scheduler.args.{key}", given[key], names, self._name)
        ours = {"max_lr": self._span.peak, **dict.fromkeys(_LENGTHS, self._length)}
        if "epochs" in given:
            del ours["total_steps"]
        return {name: ours[name] for name in names if name in ours} | given


def _find(name: str) -> Any:
    from torch.optim import lr_scheduler

    if "." not in name and name not in lr_scheduler.__all__:
        guess = closest(name, lr_scheduler.__all__)
        raise ConfigError(
            f"scheduler.name={name} is not in torch.optim.lr_scheduler.",
            f"Did you mean {guess}?" if guess else "Give one of its classes, or a dotted path.",
        )
    try:
        return pkgutil.resolve_name(name) if "." in name else getattr(lr_scheduler, name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"scheduler.name={name} was not found: {error}.", "Check it.") from None
