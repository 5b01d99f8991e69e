"""The optimizers of a stack. Each parameter group is a range of columns in its weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from runner.config.job import Job
from runner.optim.muon_with_adamw import split_for_muon
from runner.optim.optimizer_group import TAG, rate_ratio
from runner.optim.param_groups import optimizer_arguments
from runner.schedules.group_schedules import Rates
from runner.stacking.update_rules import RULES, Block, Settings, columns


@dataclass(frozen=True)
class Group:
    """One of the `param_groups` of a lone run's optimizer."""

    # The name of that optimizer in a checkpoint.
    optimizer: str
    rule: str
    parameters: list[nn.Parameter]
    keys: Mapping[str, Any]
    # Its rate is the one of this name, times the ratio.
    schedule: str
    ratio: float

    @property
    def shapes(self) -> list[torch.Size]:
        """As its optimizer sees them: to Muon a kernel is a matrix."""
        return [(p.flatten(1) if self.rule == "muon" else p).shape for p in self.parameters]

    @property
    def moments(self) -> list[str]:
        """Named as the lone optimizers name them, since a checkpoint serves both."""
        if "adamw" not in self.rule:
            return ["momentum_buffer"]
        return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if self.keys.get("amsgrad") else [])]

    def settings(self, rates: Rates | None) -> tuple[float, ...]:
        """The first fields of `Settings`. A run without rates has ended, and gets the rate 0."""
        keys, (lr, momentum) = self.keys, rates[self.schedule] if rates else (0.0, None)
        usual, beta2 = keys["betas"] if "adamw" in self.rule else (keys["momentum"], 0.0)
        momentum = usual if momentum is None else momentum
        return (lr or 0.0) * self.ratio, momentum, keys["weight_decay"], beta2, keys.get("eps", 0.0)


def groups_of(job: Job, model: nn.Module) -> list[Group]:
    """In the order of a lone run's checkpoint, which is that of a stack's columns."""
    found = []
    for name, part, groups in optimizer_arguments(job, model):
        by_rule = {part.name: groups}
        if part.name == "muon":
            by_rule["muon"], by_rule["torch_adamw"] = split_for_muon(groups, model)
        for rule, own in by_rule.items():
            for keys in (part.keys | group for group in own):
                ratio = rate_ratio(keys, part.keys["lr"])
                found.append(Group(name, rule, keys["params"], keys, keys.get(TAG, name), ratio))
    return found


class StackedOptimizer:
    """The runs' groups hold the same parameters under the same rules. Their settings may differ."""

    def __init__(self, rows: Tensor, model: nn.Module, members: Sequence[Job]) -> None:
        self._by_row = [groups_of(job, model) for job in members]
        self._groups = self._by_row[0]
        self._shapes = [group.shapes for group in self._groups]
        self._widths = [sum(shape.numel() for shape in shapes) for shapes in self._shapes]
        self._steps = rows.new_zeros(len(rows), 1, dtype=torch.float64)
        self._moments = [
            {name: rows.new_zeros(len(rows), width) for name in group.moments}
            for group, width in zip(self._groups, self._widths, strict=True)
        ]

    @property
    def state(self) -> tuple[Tensor, list[dict[str, Tensor]]]:
        return self._steps, self._moments

    def keep(self, rows: list[int]) -> None:
        self._by_row, self._steps = [self._by_row[row] for row in rows], self._steps[rows]
        self._moments = [{name: own[name][rows] for name in own} for own in self._moments]

    def table(self, rates: Sequence[Rates | None]) -> Tensor:
        """The settings of one update, by row and group."""
        pairs = zip(self._by_row, rates, strict=True)
        table = [[group.settings(own) for group in groups] for groups, own in pairs]
        return torch.tensor(table, dtype=torch.float64)

    def step(
        self, rows: Tensor, state: Any, gradient: Tensor, table: Tensor, counted: Tensor
    ) -> None:
        """Update `rows` in place, overwriting the gradient.

        A row for which `counted` is false had no items in its batch, and does not change.
        """
        (steps, moments), moves, first = state, counted[:, None].to(table.dtype), 0
        steps.add_(moves)
        weights, gradients = rows.split(self._widths, 1), gradient.split(self._widths, 1)
        blocks = list(map(Block, weights, gradients, moments, self._shapes))
        for _, alike in groupby(self._groups, lambda group: (group.optimizer, group.rule)):
            group, *others = alike
            own = slice(first, first := first + 1 + len(others))
            lr, momentum, decay, beta2, eps = table[:, own].permute(2, 1, 0)[..., None]
            settings = Settings(lr * moves, momentum, decay, beta2, eps, moves, steps)
            RULES[group.rule](blocks[own], settings, group.keys)

    def drop_vanishing_momentum(self) -> None:
        """That of a dead unit decays to a denormal number, where rounding then holds it, and a CPU
        is many times slower on those. Long before that it is too small to move a weight."""
        for group, moments in zip(self._groups, self._moments, strict=True):
            momentum = moments[group.moments[0]]
            numbers = torch.finfo(torch.promote_types(momentum.dtype, torch.float32))
            momentum.masked_fill_(momentum.abs() < numbers.tiny / numbers.eps, 0)

    def export(self, row: int) -> dict[str, Any]:
        """The `state_dict` of each of the lone run's optimizers."""
        saved: dict[str, Any] = {}
        steps = int(self._steps[row])
        for group, views in self._views(row):
            own = saved.setdefault(group.optimizer, {"state": {}, "param_groups": []})
            own["param_groups"].append({"params": list(views)})
            for index, moments in views.items():
                state: dict[str, Any] = {name: view.clone() for name, view in moments.items()}
                own["state"][index] = state
                if "adamw" in group.rule:
                    as_tensor = group.rule == "torch_adamw"
                    state["step"] = torch.tensor(float(steps)) if as_tensor else steps
        return saved

    def load(self, row: int, saved: Mapping[str, Any]) -> None:
        steps = 0
        for group, views in self._views(row):
            for index, moments in views.items():
                state = saved[group.optimizer]["state"].get(index, {})
                steps = int(state.get("step", steps))
                for name, view in moments.items():
                    if state.get(name) is not None:
                        view.copy_(state[name])
        self._steps[row].fill_(steps)

    def _views(self, row: int) -> Iterator[tuple[Group, dict[int, dict[str, Tensor]]]]:
        """For each group, its parameters' moments, by their numbers within its optimizer."""
        counts = {group.optimizer: 0 for group in self._groups}
        for group, moments, shapes in zip(self._groups, self._moments, self._shapes, strict=True):
            each = zip(*(columns(matrix[row], shapes) for matrix in moments.values()), strict=True)
            named = [dict(zip(moments, views, strict=True)) for views in each]
            yield group, dict(enumerate(named, counts[group.optimizer]))
            counts[group.optimizer] += len(named)
