"""Learning-rate schedules: pure maths. Only `torch` imports torch, when it is used.

But for `build`, these names are the `_target_`s in stored configs, so they never change.
"""

from runner.schedules import curves
from runner.schedules.borrowed import Adafactor as adafactor
from runner.schedules.borrowed import Torch as torch
from runner.schedules.curves import *  # noqa: F403
from runner.schedules.library import build
from runner.schedules.phases import Phases as sequence
from runner.schedules.pieces import Piecewise as piecewise
from runner.schedules.reduce_on_plateau import Plateau as plateau

__all__ = ["adafactor", "build", "piecewise", "plateau", "sequence", "torch"]
__all__ += curves.__all__
