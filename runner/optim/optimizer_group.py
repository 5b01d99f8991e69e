"""A run's optimizers, stepped together, each parameter group at its own rate."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from runner.optim.fused_adamw import DirectAdamW
from runner.optim.fused_layout import FusedLayout
from runner.schedules.group_schedules import MAIN, GroupRate, Rates

# The key that ties one of torch's parameter groups to one of `param_groups`.
TAG = "param_group"


def column(group: str) -> str:
    return "lr" if group == MAIN else f"lr/{group}"


def set_momentum(group: dict[str, Any], momentum: float) -> None:
    if "betas" in group:
        group["betas"] = (momentum, *group["betas"][1:])
    elif "momentum" in group:
        group["momentum"] = momentum


def ratio(rate: Any, peak: float) -> float:
    # A tensor holds the peak only to its own precision; that is no ratio.
    return 1.0 if (not rate and not peak) or abs(rate / peak - 1) < 1e-6 else float(rate) / peak


def rate_ratio(group: Mapping[str, Any], peak: float) -> float:
    """What a parameter group's scheduled rate is multiplied by."""
    return ratio(group["lr"], peak) if peak and group["lr"] is not None else 1.0


def ema_share(ema: float, step: int, bias_correction: bool) -> float:
    """How far the average moves towards the weights after update number `step`.

    With Adam's bias correction, the weights of `k` updates ago count `ema**k`. Without it, as in
    torch.optim.swa_utils, those of the first update also stand for all earlier times.
    """
    return (1 - ema) / (1 - ema**step if bias_correction or step == 1 else 1)


class ScheduledOptimizer:
    """One optimizer. Parameter groups that a user's optimizer made keep their rates' ratios."""

    def __init__(
        self,
        name: str,
        optimizer: torch.optim.Optimizer,
        peak: float,
        keys: Collection[str],
        direct: bool,
    ) -> None:
        """`direct` says that `torch_adamw` built it, so that no user's code has a hook on it."""
        self.name, self.optimizer = name, optimizer
        self._direct = DirectAdamW(optimizer) if direct else None
        self._layout = FusedLayout(optimizer)
        self._built = [dict(group) for group in optimizer.param_groups]
        self._keys = {*keys, "weight_decay", "fused", TAG}
        self._ratios = [rate_ratio(group, peak) for group in self._built]
        # Schedule-free optimizers step at one point and are evaluated at another.
        self.has_modes = hasattr(optimizer, "train") and hasattr(optimizer, "eval")
        if self.has_modes:
            optimizer.train()  # type: ignore[attr-defined]

    def set_rates(self, rates: Rates) -> None:
        groups = zip(self.optimizer.param_groups, self._built, self._ratios, strict=True)
        for group, built, share in groups:
            lr, momentum = rates[group.get(TAG, self.name)]
            if lr is not None:
                # A new tensor, since the groups that took the default rate share the old one.
                is_tensor = isinstance(group["lr"], torch.Tensor)
                group["lr"] = torch.full_like(group["lr"], lr * share) if is_tensor else lr * share
            if momentum is not None and not self.has_modes:
                set_momentum(group, momentum)
                built["cycled"] = True
            elif built.get("cycled"):
                group.update({k: built[k] for k in built.keys() & {"betas", "momentum"}})

    def step(self, skip: torch.Tensor | None) -> None:
        with self._layout.aligned():
            if skip is None:
                (self._direct or self.optimizer).step()
            else:
                vars(self.optimizer).update(found_inf=skip, grad_scale=None)
                self.optimizer.step()

    def load(self, saved: Mapping[str, Any]) -> None:
        """Load the optimizer's state, but keep this run's settings: a branch may change them."""
        groups = [
            {**ours, **theirs, **{key: ours[key] for key in ours.keys() & self._keys}}
            for theirs, ours in zip(saved["param_groups"], self._built, strict=True)
        ]
        for group in groups:
            group.pop("cycled", None)
        self.optimizer.load_state_dict({**saved, "param_groups": groups})
        self._direct = self._direct and DirectAdamW(self.optimizer)
        self._layout = FusedLayout(self.optimizer)


class OptimizerGroup:
    def __init__(
        self,
        members: list[ScheduledOptimizer],
        parameters: list[torch.nn.Parameter],
        ema: float | None,
    ) -> None:
        self._members, self.parameters = members, parameters
        self._ema, self._average = ema, list[torch.Tensor]()
        # `GradScaler.unscale_` takes this object for an optimizer, and reads this.
        self.param_groups = [{"params": parameters}]
        # Whether the weights that are evaluated differ from those that are trained.
        self.has_modes = ema is not None or any(member.has_modes for member in members)
        # Not fused SGD: told to skip its first step, it keeps a momentum that was never set.
        self.fused = all(
            isinstance(member.optimizer, torch.optim.Adam) and group.get("fused")
            for member in members
            for group in member.optimizer.param_groups
        )

    def prepare(self, rates: Rates) -> dict[str, float | None]:
        """Clear the gradients and set the rates. Returns the rates by their names in a row."""
        for parameter in self.parameters:
            parameter.grad = None
        logged = {column(name): rate.lr for name, rate in rates.items()}
        for member in self._members:
            member.set_rates(rates)
            # Before the step, which uses this d and then grows it.
            if "d" in (group := member.optimizer.param_groups[0]):
                name = "lr/d*lr" if member.name == MAIN else f"lr/{member.name}/d*lr"
                logged[name] = float(group["d"]) * (rates.get(member.name, GroupRate(0)).lr or 0)
        return logged

    def step(self, skip: torch.Tensor | None = None) -> None:
        """`skip` is a flag on the GPU that makes a fused optimizer do nothing."""
        for member in self._members:
            member.step(skip)

    def update_average(self, step: int, bias_correction: bool) -> None:
        """Move the EMA towards the weights after update number `step`."""
        if self._ema is None:
            return
        if self._average:
            share = ema_share(self._ema, step, bias_correction)
            torch._foreach_lerp_(self._average, [p.detach() for p in self.parameters], share)
        else:
            self._average = self.training_weights()

    def chosen_rates(self) -> dict[str, float]:
        """What Adafactor used for the first parameter of each group that has been updated."""
        rates: dict[str, float] = {}
        for member in self._members:
            optimizer: Any = member.optimizer
            for group in filter(lambda g: g.get("relative_step"), optimizer.param_groups):
                if state := next(filter(None, map(optimizer.state.get, group["params"])), None):
                    name = column(group.get(TAG, member.name))
                    rates[name] = float(optimizer._get_lr(group, state))
        return rates

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Swap in the weights to evaluate and save: the EMA's, or a schedule-free optimizer's.

        The training weights come back from a copy, since switching modes back would round them.
        """
        switching: list[Any] = [each.optimizer for each in self._members if each.has_modes]
        before = self.training_weights()
        self._restore(self._average)
        for optimizer in switching:
            optimizer.eval()
        try:
            yield
        finally:
            for optimizer in switching:
                optimizer.train()
            self._restore(before)

    def training_weights(self) -> list[torch.Tensor]:
        return [p.detach().clone() for p in self.parameters] if self.has_modes else []

    def resume(self, training_weights: list[torch.Tensor]) -> None:
        """Call this after the model has loaded a checkpoint's evaluation weights."""
        self._average = self.training_weights() if self._ema is not None else []
        self._restore(training_weights)

    def keep_current_weights(self) -> None:
        """Stop swapping in averaged weights: from now on the model is evaluated as it is."""
        self._members, self._average, self.has_modes = [], [], False

    def _restore(self, weights: list[torch.Tensor]) -> None:
        for parameter, saved in zip(self.parameters, weights, strict=False):
            parameter.detach().copy_(saved)

    def state_dict(self) -> dict[str, Any]:
        return {member.name: member.optimizer.state_dict() for member in self._members}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for member in self._members:
            member.load(saved[member.name])
