"""torch's fused AdamW on a CPU, without the checks that its `step` repeats on every update.

For a small model they take longer than the kernel. The result is the same, bit for bit.
"""

from typing import Any

import torch
from torch import Tensor


class DirectAdamW:
    """Steps an optimizer that `torch_adamw` built. Make a new one after loading its state."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        # For each group: its moments and counts, in the kernel's order.
        self._states: list[list[list[Tensor]]] | None = None

    def step(self) -> None:
        groups = self._optimizer.param_groups
        gradients = [[parameter.grad for parameter in group["params"]] for group in groups]
        whole = all(g is not None and not g.is_sparse for own in gradients for g in own)
        if not (whole and self._states):
            # torch makes the state, and passes over a parameter that has no gradient.
            self._optimizer.step()
            if whole and self._states is None:
                self._states = list(map(self._state_of, groups)) if all(map(_fits, groups)) else []
            return
        with torch.no_grad():
            for group, own, state in zip(groups, gradients, self._states, strict=True):
                means, squares, highest, counts = state
                torch._foreach_add_(counts, 1)
                torch._fused_adamw_(
                    group["params"],
                    own,
                    means,
                    squares,
                    highest,
                    counts,
                    lr=group["lr"],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=group["amsgrad"],
                    maximize=False,
                )

    def _state_of(self, group: dict[str, Any]) -> list[list[Tensor]]:
        states = [self._optimizer.state[parameter] for parameter in group["params"]]
        names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
        return [[state[name] for state in states if name in state] for name in names]


def _fits(group: dict[str, Any]) -> bool:
    """One call of the kernel takes tensors of one type."""
    kinds = {(parameter.is_cpu, parameter.dtype) for parameter in group["params"]}
    return bool(group["fused"]) and len(kinds) == 1 and kinds.pop()[0]
