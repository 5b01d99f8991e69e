"""Both AdamWs and SGD for a stack: one update of a matrix whose rows are runs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.config.job import Job
from runner.schedules.bundle import GroupRate


class RowOptimizer:
    def __init__(self, rows: Tensor, shapes: Sequence[torch.Size], members: Sequence[Job]) -> None:
        self._rows, self._shapes = rows, shapes
        self._kind = members[0].optimizer.name
        self._keys = [member.optimizer.keys for member in members]
        # Named as the lone optimizers name them, since a checkpoint serves both.
        names = ["momentum_buffer"] if self._kind == "sgd" else ["exp_avg", "exp_avg_sq"]
        names += ["max_exp_avg_sq"] * self._keys[0].get("amsgrad", False)
        self._state = {name: torch.zeros_like(rows) for name in names}
        self._updates = [0] * len(rows)

    def views(self, matrix: Tensor) -> list[Tensor]:
        """Each parameter's columns, in its own shape after the rows."""
        columns = matrix.split([shape.numel() for shape in self._shapes], dim=-1)
        pairs = zip(columns, self._shapes, strict=True)
        return [part.view((*matrix.shape[:-1], *shape)).detach() for part, shape in pairs]

    def step(self, gradient: Tensor, rates: Mapping[int, GroupRate]) -> None:
        """Uses up `gradient`. A row without a rate has ended, and gets the rate 0."""
        self._updates = [n + 1 for n in self._updates]
        scalars = self._sgd_scalars if self._kind == "sgd" else self._adamw_scalars
        table = [scalars(row, *rates.get(row, GroupRate(0.0))) for row in range(len(self._rows))]
        columns = self._rows.new_tensor(table).split(1, dim=1)
        (self._sgd if self._kind == "sgd" else self._adamw)(gradient, *columns)

    def _adamw_scalars(self, row: int, lr: Any, momentum: float | None) -> list[float]:
        keys, n = self._keys[row], self._updates[row]
        beta1, beta2 = keys["betas"][0] if momentum is None else momentum, keys["betas"][1]
        root = math.sqrt(1 - beta2**n)
        size = lr * root / (1 - beta1**n) if keys.get("correct_bias", True) else lr
        # torch adds eps after dividing √v by this root.
        eps = keys["eps"] * root if self._kind == "torch_adamw" else keys["eps"]
        return [1 - beta1, 1 - beta2, eps, -size, 1 - lr * keys["weight_decay"]]

    def _adamw(
        self, g: Tensor, rest1: Tensor, rest2: Tensor, eps: Tensor, size: Tensor, keep: Tensor
    ) -> None:
        m = self._state["exp_avg"].lerp_(g, rest1)
        v = self._state["exp_avg_sq"].lerp_(g.square_(), rest2)
        if (highest := self._state.get("max_exp_avg_sq")) is not None:
            v = torch.maximum(highest, v, out=highest)
        direction = torch.div(m, torch.sqrt(v, out=g).add_(eps), out=g)
        if self._kind == "torch_adamw":
            self._rows.mul_(keep).addcmul_(direction, size)
        else:
            self._rows.addcmul_(direction, size).mul_(keep)

    def _sgd_scalars(self, row: int, lr: Any, momentum: float | None) -> list[float]:
        keys = self._keys[row]
        return [-lr, keys["momentum"] if momentum is None else momentum, keys["weight_decay"]]

    def _sgd(self, g: Tensor, size: Tensor, momentum: Tensor, decay: Tensor) -> None:
        velocity = self._state["momentum_buffer"].mul_(momentum).add_(g.addcmul_(self._rows, decay))
        direction = g.addcmul_(velocity, momentum) if self._keys[0]["nesterov"] else velocity
        self._rows.addcmul_(direction, size)

    def export(self, row: int) -> dict[str, Any]:
        states: list[dict[str, Any]] = [{} for _ in self._shapes]
        for name, matrix in self._state.items():
            for state, view in zip(states, self.views(matrix[row]), strict=True):
                state[name] = view.clone()
        for state in states if self._kind != "sgd" else ():
            n = self._updates[row]
            state["step"] = torch.tensor(float(n)) if self._kind == "torch_adamw" else n
        indices = list(range(len(states)))
        return {"state": dict(enumerate(states)), "param_groups": [{"params": indices}]}

    def load(self, row: int, saved: Mapping[str, Any]) -> None:
        for name, matrix in self._state.items():
            for index, view in enumerate(self.views(matrix[row])):
                if (value := saved["state"].get(index, {}).get(name)) is not None:
                    view.copy_(value)
        self._updates[row] = int(saved["state"].get(0, {}).get("step", 0))
