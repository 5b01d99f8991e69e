"""Both AdamWs and SGD for a stack: one update of a matrix whose rows are runs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.config.job import Job
from runner.schedules.group_schedules import GroupRate


def columns(matrix: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Split a matrix with a row for each run into views of shape (runs, *parameter's shape)."""
    parts = matrix.split([shape.numel() for shape in shapes], dim=-1)
    pairs = zip(parts, shapes, strict=True)
    return [part.view((*matrix.shape[:-1], *shape)).detach() for part, shape in pairs]


class StackedOptimizer:
    def __init__(self, rows: Tensor, shapes: Sequence[torch.Size], members: Sequence[Job]) -> None:
        self._shapes, self._kind = shapes, members[0].optimizer.name
        self._keys = keys = [member.optimizer.keys for member in members]
        # Named as the lone optimizers name them, since a checkpoint serves both.
        names = ["momentum_buffer"] if self._kind == "sgd" else ["exp_avg", "exp_avg_sq"]
        self._names = [*names, "max_exp_avg_sq"] if keys[0].get("amsgrad") else names
        self.state = {name: torch.zeros_like(rows) for name in self._names}
        self.state["step"] = step = rows.new_zeros(len(rows), 1, dtype=torch.float64)

        def column(values: list[float]) -> Tensor:
            return step.new_tensor(values)[:, None]

        self._decay = column([own["weight_decay"] for own in keys])
        if self._kind != "sgd":
            self._beta2 = column([own["betas"][1] for own in keys])
            self._eps = column([own["eps"] for own in keys])

    def table(self, rates: Mapping[int, GroupRate]) -> Tensor:
        """Each row's rate and momentum. A row without a rate has ended, and gets the rate 0."""
        table = []
        for row, keys in enumerate(self._keys):
            lr, momentum = rates.get(row, (0.0, None))
            usual = keys["momentum"] if self._kind == "sgd" else keys["betas"][0]
            table.append((lr, usual if momentum is None else momentum))
        return torch.tensor(table, dtype=torch.float64)

    def step(
        self, rows: Tensor, state: Mapping[str, Tensor], g: Tensor, table: Tensor, counted: Tensor
    ) -> None:
        """Update `rows` in place, overwriting the gradient `g`.

        A row for which `counted` is false had no items in its batch, and does not change.
        """
        lr, momentum = table.split(1, dim=1)
        moves = counted[:, None].to(table.dtype)
        state["step"].add_(moves)
        rule = self._sgd if self._kind == "sgd" else self._adamw
        rule(rows, state, g, lr * moves, momentum, moves)

    def _adamw(
        self, rows: Tensor, state: Any, g: Tensor, lr: Tensor, beta1: Tensor, moves: Tensor
    ) -> None:
        n, as_torch = state["step"].clamp(min=1), self._kind == "torch_adamw"
        root = (1 - self._beta2**n).sqrt()
        size = lr * root / (1 - beta1**n) if self._keys[0].get("correct_bias", True) else lr
        # torch adds eps after dividing √v by this root.
        eps = self._eps * root if as_torch else self._eps
        scalars = (1 - beta1) * moves, (1 - self._beta2) * moves, eps, -size, 1 - lr * self._decay
        rest1, rest2, eps, size, keep = torch.stack(scalars).to(g.dtype)

        m = state["exp_avg"].lerp_(g, rest1)
        v = state["exp_avg_sq"].lerp_(g.mul_(g), rest2)
        if (max_v := state.get("max_exp_avg_sq")) is not None:
            v = max_v.clamp_(min=v)
        direction = m / v.sqrt().add_(eps)
        if as_torch:
            rows.mul_(keep).addcmul_(direction, size)
        else:
            rows.addcmul_(direction, size).mul_(keep)

    def _sgd(
        self, rows: Tensor, state: Any, g: Tensor, lr: Tensor, momentum: Tensor, moves: Tensor
    ) -> None:
        scalars = -lr, momentum.where(moves > 0, 1.0), self._decay * moves
        size, momentum, decay = torch.stack(scalars).to(g.dtype)
        velocity = state["momentum_buffer"].mul_(momentum).add_(g.addcmul_(rows, decay))
        direction = g.addcmul_(velocity, momentum) if self._keys[0]["nesterov"] else velocity
        rows.addcmul_(direction, size)

    def export(self, row: int) -> dict[str, Any]:
        states: list[dict[str, Any]] = [{} for _ in self._shapes]
        for name in self._names:
            for index, view in enumerate(columns(self.state[name][row], self._shapes)):
                states[index][name] = view.clone()
        if self._kind != "sgd":
            n = int(self.state["step"][row])
            for state in states:
                state["step"] = torch.tensor(float(n)) if self._kind == "torch_adamw" else n
        indices = list(range(len(states)))
        return {"state": dict(enumerate(states)), "param_groups": [{"params": indices}]}

    def load(self, row: int, saved: Mapping[str, Any]) -> None:
        for name in self._names:
            for index, view in enumerate(columns(self.state[name][row], self._shapes)):
                if (value := saved["state"].get(index, {}).get(name)) is not None:
                    view.copy_(value)
        self.state["step"][row].fill_(int(saved["state"].get(0, {}).get("step", 0)))
