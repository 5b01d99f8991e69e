"""Optimizers from their makers' packages, which are extras. Each is imported when it is built."""

import math
from typing import TYPE_CHECKING, Annotated, Any

from runner.keys import (
    Betas,
    Flag,
    Natural,
    NonNegative,
    Positive,
    below_one,
    flag,
    list_of,
    non_negative,
    number,
    optional,
    positive,
)

if TYPE_CHECKING:
    from torch.optim import Optimizer

# What to install for each; it is imported by the same name.
PACKAGES = {
    "adafactor": "transformers",
    "dadapt_adam": "dadaptation",
    "prodigy": "prodigyopt",
    "schedule_free": "schedulefree",
}

Limit = Annotated[float | None, optional(positive)]


def adafactor(
    params: Any,
    lr: NonNegative = 0.05,
    relative_step: Annotated[bool | None, optional(flag)] = None,
    scale_parameter: Flag = True,
    warmup_init: Flag = False,
    beta1: Annotated[float | None, optional(below_one)] = None,
    eps: Annotated[tuple[float, float], list_of(non_negative, length=2)] = (1e-30, 1e-3),
    clip_threshold: Positive = 1,
    decay_rate: Annotated[float, number] = -0.8,
    weight_decay: NonNegative = 0,
) -> "Optimizer":
    from transformers.optimization import Adafactor

    return Adafactor(
        params,
        lr=None if relative_step else lr,
        relative_step=bool(relative_step),
        scale_parameter=scale_parameter,
        warmup_init=warmup_init,
        beta1=beta1,
        eps=eps,
        clip_threshold=clip_threshold,
        decay_rate=decay_rate,
        weight_decay=weight_decay,
    )


def dadapt_adam(
    params: Any,
    lr: Positive = 1,
    betas: Betas = (0.9, 0.999),
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.01,
    decouple: Flag = True,
    use_bias_correction: Flag = True,
    d0: Positive = 1e-6,
    growth_rate: Limit = None,
) -> "Optimizer":
    from dadaptation import DAdaptAdam

    optimizer: Optimizer = DAdaptAdam(
        params,
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        decouple=decouple,
        use_bias_correction=use_bias_correction,
        d0=d0,
        growth_rate=growth_rate or math.inf,
    )
    return optimizer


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
    growth_rate: Limit = None,
) -> "Optimizer":
    from prodigyopt import Prodigy

    optimizer: Optimizer = Prodigy(
        params,
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        decouple=decouple,
        use_bias_correction=use_bias_correction,
        safeguard_warmup=safeguard_warmup,
        d0=d0,
        d_coef=d_coef,
        growth_rate=growth_rate or math.inf,
    )
    return optimizer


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
    from schedulefree import AdamWScheduleFree

    optimizer: Optimizer = AdamWScheduleFree(
        params, lr, betas, eps, weight_decay, warmup_steps, r, weight_lr_power
    )
    return optimizer
