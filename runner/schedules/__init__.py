"""Learning-rate schedules: pure maths, no torch.

These names are the `_target_`s in stored configs, so they never change.
"""

from runner.schedules.curves import Multistep as multistep
from runner.schedules.curves import OneCycle as one_cycle
from runner.schedules.curves import (
    constant,
    cosine,
    cosine_with_restarts,
    exponential,
    inverse_sqrt,
    linear,
    polynomial,
    wsd,
)
from runner.schedules.pieces import Piecewise as piecewise
from runner.schedules.reduce_on_plateau import Plateau as plateau

__all__ = [
    "constant",
    "cosine",
    "cosine_with_restarts",
    "exponential",
    "inverse_sqrt",
    "linear",
    "multistep",
    "one_cycle",
    "piecewise",
    "plateau",
    "polynomial",
    "wsd",
]
