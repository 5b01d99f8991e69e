"""The built-in optimizers, and one table of their traits.

Some come from other packages, which are extras. Each is imported when it is built.
"""

import math
import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from runner.config.param_groups import Traits
from runner.schema.keys import (
    BelowOne,
    Betas,
    Count,
    Flag,
    Natural,
    NonNegative,
    Number,
    Pair,
    Positive,
)

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

# Each is a `_target_` in conf/optimizer/, as `runner.optim.NAME`.
__all__ = ["adafactor", "dadapt_adam", "muon", "prodigy", "reference_adamw", "schedule_free"]
__all__ += ["sgd", "torch_adamw"]

# An optimizer that is not listed has the defaults of `Traits`.
TRAITS = {
    "torch_adamw": Traits(per_row=("lr", "betas", "eps", "weight_decay"), direct=True),
    "reference_adamw": Traits(per_row=("lr", "betas", "eps", "weight_decay")),
    "sgd": Traits(per_row=("lr", "momentum", "weight_decay")),
    "muon": Traits(
        per_row=("lr", "momentum", "betas", "eps", "weight_decay"),
        takes_model=True,
        needs_whole=True,
    ),
    "adafactor": Traits(
        package="transformers", has_momentum=False, relative_step=True, needs_whole=True
    ),
    "dadapt_adam": Traits(package="dadaptation", one_rate=True, needs_whole=True),
    "prodigy": Traits(package="prodigyopt", one_rate=True, needs_whole=True),
    "schedule_free": Traits(package="schedulefree", has_momentum=False),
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
    from runner.optim.eager_adamw import EagerAdamW
    from runner.optim.fused_layout import is_dense

    tensors = [p for item in params for p in (item["params"] if isinstance(item, dict) else [item])]
    fused = all(p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in tensors)
    fused = fused and all(map(is_dense, tensors))
    return EagerAdamW(params, lr, betas, eps, weight_decay, amsgrad, fused=fused)


def reference_adamw(
    params: Sequence[Any],
    lr: NonNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.01,
    correct_bias: Flag = True,
) -> "Optimizer":
    from runner.optim.bert_adamw import ReferenceAdamW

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
    adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw",
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
) -> "Optimizer":
    """`betas` and `eps` are those of the AdamW that takes what Muon does not."""
    from runner.optim.muon_with_adamw import MuonWithAdamW

    both = {"lr": lr, "weight_decay": weight_decay}
    own = {"momentum": momentum, "nesterov": nesterov, "ns_steps": ns_steps}
    return MuonWithAdamW(
        params,
        model,
        both | own | {"adjust_lr_fn": adjust_lr_fn},
        both | {"betas": betas, "eps": eps},
    )


def adafactor(
    params: Any,
    lr: NonNegative = 0.05,
    relative_step: Flag | None = None,
    scale_parameter: Flag = True,
    warmup_init: Flag = False,
    beta1: BelowOne | None = None,
    eps: Pair[NonNegative] = (1e-30, 1e-3),
    clip_threshold: Positive = 1,
    decay_rate: Number = -0.8,
    weight_decay: NonNegative = 0,
) -> "Optimizer":
    given = dict(locals(), lr=None if relative_step else lr, relative_step=bool(relative_step))
    return _from_package("transformers.optimization:Adafactor", given)


def dadapt_adam(
    params: Any,
    lr: Positive = 1,
    betas: Betas = (0.9, 0.999),
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.01,
    decouple: Flag = True,
    use_bias_correction: Flag = True,
    d0: Positive = 1e-6,
    growth_rate: Positive | None = None,
) -> "Optimizer":
    given = dict(locals(), growth_rate=growth_rate or math.inf)
    return _from_package("dadaptation:DAdaptAdam", given)


def prodigy(
    params: Any,
    lr: Positive = 1,
    betas: Betas = (0.9, 0.999),
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.01,
    decouple: Flag = True,
    use_bias_correction: Flag = True,
    safeguard_warmup: Flag = True,
    d0: Positive = 1e-6,
    d_coef: Positive = 1,
    growth_rate: Positive | None = None,
) -> "Optimizer":
    return _from_package("prodigyopt:Prodigy", dict(locals(), growth_rate=growth_rate or math.inf))


def schedule_free(
    params: Any,
    lr: NonNegative = 0.0025,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.01,
    warmup_steps: Natural = 0,
    r: NonNegative = 0,
    weight_lr_power: NonNegative = 2,
) -> "Optimizer":
    return _from_package("schedulefree:AdamWScheduleFree", dict(locals()))


def _from_package(name: str, arguments: dict[str, Any]) -> "Optimizer":
    """Our keys have the names of that class's arguments."""
    return pkgutil.resolve_name(name)(**arguments)  # type: ignore[no-any-return]
