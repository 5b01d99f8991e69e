"""The BERT-style AdamW, written to be read."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT


class ReferenceAdamW(torch.optim.Optimizer):
    """AdamW as in BERT. For a parameter θ's n-th update, with gradient g:

        m = β₁m + (1 − β₁)g;  v = β₂v + (1 − β₂)g²
        a = lr·√(1 − β₂ⁿ) / (1 − β₁ⁿ) if correct_bias else lr
        θ = θ − a·m / (√v + eps);  then  θ = θ − lr·weight_decay·θ

    torch's AdamW adds eps after correcting v, and decays before the step.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "correct_bias": correct_bias,
        }
        _check(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check({**self.defaults, **param_group})
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        work = [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]
        if any(parameter.grad.is_sparse for parameter, _ in work):
            raise RuntimeError(
                "ReferenceAdamW does not take sparse gradients. "
                "Build the embedding with sparse=False, or use torch.optim.SparseAdam."
            )
        for parameter, group in work:
            self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, theta: torch.Tensor, g: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[theta]
        if not state:
            state.update(
                step=0, exp_avg=torch.zeros_like(theta), exp_avg_sq=torch.zeros_like(theta)
            )
        state["step"] += 1
        n, m, v = state["step"], state["exp_avg"], state["exp_avg_sq"]
        lr, (beta1, beta2) = float(group["lr"]), group["betas"]

        m.mul_(beta1).add_(g, alpha=1 - beta1)
        v.mul_(beta2).addcmul_(g, g, value=1 - beta2)
        a = lr * math.sqrt(1 - beta2**n) / (1 - beta1**n) if group["correct_bias"] else lr
        theta.addcdiv_(m, v.sqrt().add_(group["eps"]), value=-a)
        if group["weight_decay"]:
            theta.mul_(1 - lr * group["weight_decay"])


def _check(settings: dict[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay"):
        if not 0 <= settings[name] < math.inf:
            raise ValueError(f"{name}={settings[name]} must be finite and not negative.")
    betas = settings["betas"]
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas={betas} must be two numbers, each at least 0 and less than 1.")
