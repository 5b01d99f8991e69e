"""The built-in optimizers, whose keys can be checked without importing torch.

The functions are the `_target_`s in stored configs, so their names never change.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any

from runner.keys import BelowOne, Betas, Count, Flag, NonNegative, choice
from runner.optim.borrowed import adafactor, dadapt_adam, prodigy, schedule_free

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from runner.optim.reference import ReferenceAdamW
    from runner.optim.scheduler import Scheduler, SchedulerGroup

__all__ = [
    "ReferenceAdamW",
    "Scheduler",
    "SchedulerGroup",
    "adafactor",
    "dadapt_adam",
    "muon",
    "prodigy",
    "reference_adamw",
    "schedule_free",
    "sgd",
    "torch_adamw",
]

_NEED_TORCH = {
    "ReferenceAdamW": "reference",
    "Scheduler": "scheduler",
    "SchedulerGroup": "scheduler",
}


def torch_adamw(
    params: Sequence[Any],
    lr: NonNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.01,
    amsgrad: Flag = False,
) -> "Optimizer":
    """torch's AdamW, fused where it can be."""
    import torch

    tensors = [p for item in params for p in (item["params"] if isinstance(item, dict) else [item])]
    fused = all(p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in tensors)
    return torch.optim.AdamW(params, lr, betas, eps, weight_decay, amsgrad, fused=fused)


def reference_adamw(
    params: Sequence[Any],
    lr: NonNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.01,
    correct_bias: Flag = True,
) -> "Optimizer":
    from runner.optim.reference import ReferenceAdamW

    return ReferenceAdamW(params, lr, betas, eps, weight_decay, correct_bias)


def sgd(
    params: Sequence[Any],
    lr: NonNegative = 0.1,
    momentum: BelowOne = 0.9,
    weight_decay: NonNegative = 0.0,
    nesterov: Flag = False,
) -> "Optimizer":
    import torch

    # Without momentum, Nesterov's update is the plain one; torch refuses the pair.
    nesterov = nesterov and momentum > 0
    return torch.optim.SGD(params, lr, momentum, weight_decay=weight_decay, nesterov=nesterov)


def muon(
    params: Sequence[Any],
    model: "nn.Module",
    lr: NonNegative = 1e-3,
    weight_decay: NonNegative = 0.01,
    momentum: BelowOne = 0.95,
    nesterov: Flag = True,
    ns_steps: Count = 5,
    adjust_lr_fn: Annotated[str, choice("match_rms_adamw", "original")] = "match_rms_adamw",
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
) -> "Optimizer":
    """`betas` and `eps` are those of the AdamW that takes what Muon does not."""
    from runner.optim.matrices import MuonWithAdamW

    both = {"lr": lr, "weight_decay": weight_decay}
    own = {"momentum": momentum, "nesterov": nesterov, "ns_steps": ns_steps}
    return MuonWithAdamW(
        params,
        model,
        both | own | {"adjust_lr_fn": adjust_lr_fn},
        both | {"betas": betas, "eps": eps},
    )


def __getattr__(name: str) -> Any:
    if name in _NEED_TORCH:
        return getattr(import_module(f"{__name__}.{_NEED_TORCH[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
