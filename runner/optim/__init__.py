"""The built-in optimizers. Their keys can be checked without importing torch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from runner.keys import BelowOne, Flag, NonNegative, below_one, list_of

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

    from runner.optim.reference import ReferenceAdamW

__all__ = ["ReferenceAdamW", "reference_adamw", "sgd", "torch_adamw"]

Betas = Annotated[tuple[float, float], list_of(below_one, length=2)]


def torch_adamw(
    params: Sequence["Tensor"],
    lr: NonNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.01,
    amsgrad: Flag = False,
) -> "Optimizer":
    """torch's AdamW, fused where it can be."""
    import torch

    fused = all(p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in params)
    return torch.optim.AdamW(params, lr, betas, eps, weight_decay, amsgrad, fused=fused)


def reference_adamw(
    params: Sequence["Tensor"],
    lr: NonNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.01,
    correct_bias: Flag = True,
) -> "Optimizer":
    from runner.optim.reference import ReferenceAdamW

    return ReferenceAdamW(params, lr, betas, eps, weight_decay, correct_bias)


def sgd(
    params: Sequence["Tensor"],
    lr: NonNegative = 0.1,
    momentum: BelowOne = 0.9,
    weight_decay: NonNegative = 0.0,
    nesterov: Flag = False,
) -> "Optimizer":
    import torch

    # Without momentum, Nesterov's update is the plain one; torch refuses the pair.
    nesterov = nesterov and momentum > 0
    return torch.optim.SGD(params, lr, momentum, weight_decay=weight_decay, nesterov=nesterov)


def __getattr__(name: str) -> Any:
    if name == "ReferenceAdamW":
        from runner.optim.reference import ReferenceAdamW

        return ReferenceAdamW
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
