"""Our schedules as torch `LRScheduler`s, for use in another training loop."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from runner.optim.optimizer_group import ratio, set_momentum
from runner.schedules.schedule import Schedule
from runner.schedules.standalone import Built


class Scheduler(LRScheduler):
    """Sets the optimizer's rate to `schedule(t)`, where t counts the calls of `step`.

    Groups keep the ratios that they had. The one that follows the schedule itself is the one
    at the schedule's peak or, failing that, the highest.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, schedule: Callable[[int], float]) -> None:
        rates = [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
        self._given, self._highest = schedule, max(rates)
        self._build()
        self._seen: list[tuple[int, float]] = []
        peak = getattr(self._fresh, "peak", None)
        self._main_rate = next((r for r in rates if peak and ratio(r, peak) == 1), max(rates))
        self._ratios = [ratio(rate, self._main_rate) for rate in rates]
        for group in optimizer.param_groups:
            if isinstance(group["lr"], torch.Tensor):
                # Groups that took the default share one tensor, and torch writes into it.
                group["lr"] = group["lr"].clone()
        super().__init__(optimizer)

    def step(self, metric: float | torch.Tensor | None = None) -> None:
        """Call after each update. For plateau, pass the metric whenever there is a new one."""
        if metric is not None:
            self._observe(self.last_epoch + 1, float(metric))
        super().step()
        self._set_momentum()

    def get_lr(self) -> list[float | torch.Tensor]:
        added = self.optimizer.param_groups[len(self._ratios) :]
        self._ratios += [ratio(group["lr"], self._main_rate) for group in added]
        rate = self._schedule(self.last_epoch)
        return [rate * share for share in self._ratios]

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.last_epoch, "seen": list(self._seen), "ratios": list(self._ratios)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also puts the rate into the optimizer, so the two may be loaded in either order."""
        self._schedule, self._seen, self._ratios = self._copy(), [], list(state_dict["ratios"])
        for step, metric in state_dict["seen"]:
            self._observe(step, metric)
        self.last_epoch, self._step_count = state_dict["steps"] - 1, state_dict["steps"] + 2
        self.step()

    def __getstate__(self) -> dict[str, Any]:
        """Curves are closures, so they are drawn again."""
        return {k: v for k, v in vars(self).items() if k not in ("_fresh", "_schedule")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _seen=[])
        self._build()
        for step, metric in state["_seen"]:
            self._observe(step, metric)

    def _build(self) -> None:
        given = self._given
        self._fresh = given.under(self._highest) if isinstance(given, Built) else given
        # Copied, so that one plateau schedule can serve several optimizers.
        self._schedule = self._copy()

    def _copy(self) -> Callable[[int], float]:
        remembers = isinstance(self._fresh, Schedule) and self._fresh.shape.monitors
        return deepcopy(self._fresh) if remembers else self._fresh

    def _observe(self, step: int, metric: float) -> None:
        if isinstance(self._schedule, Schedule) and (names := self._schedule.shape.monitors):
            self._seen.append((step, metric))
            self._schedule.observe(step, dict.fromkeys(names, metric))

    def _set_momentum(self) -> None:
        if isinstance(self._schedule, Schedule):
            momentum = self._schedule.momentum(self.last_epoch)
            if momentum is not None:
                for group in self.optimizer.param_groups:
                    set_momentum(group, momentum)


class SchedulerGroup:
    """Steps several schedulers, ours or torch's, as one."""

    def __init__(self, *schedulers: LRScheduler) -> None:
        self.schedulers = schedulers

    def step(self, metric: float | torch.Tensor | None = None) -> None:
        for scheduler in self.schedulers:
            if isinstance(scheduler, Scheduler):
                scheduler.step(metric)
            elif not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()
            elif metric is not None:
                scheduler.step(metric)

    def get_last_lr(self) -> list[float]:
        """The rate of each group of each optimizer, in order."""
        return [float(rate) for scheduler in self.schedulers for rate in scheduler.get_last_lr()]

    def state_dict(self) -> dict[str, Any]:
        return {"schedulers": [scheduler.state_dict() for scheduler in self.schedulers]}

    def load_state_dict(self, state_dict: dict[str, Sequence[dict[str, Any]]]) -> None:
        states = state_dict["schedulers"]
        if len(states) != len(self.schedulers):
            raise ValueError(
                f"The state is of {len(states)} schedulers, not {len(self.schedulers)}."
            )
        for scheduler, state in zip(self.schedulers, states, strict=True):
            scheduler.load_state_dict(state)
