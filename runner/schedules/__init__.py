"""Learning-rate schedules: pure maths. Only `scheduler=torch` imports torch, when it is used.

Except `build`, these names are the `_target_`s in stored configs, so they never change.
"""

from runner.schedules import curves
from runner.schedules.curves import *  # noqa: F403
from runner.schedules.piecewise_constant import Piecewise as piecewise
from runner.schedules.reduce_on_plateau import Plateau as plateau
from runner.schedules.sequential import Phases as sequence
from runner.schedules.standalone import build
from runner.schedules.torch_scheduler import Torch as torch

__all__ = ["build", "piecewise", "plateau", "sequence", "torch"]
__all__ += curves.__all__
