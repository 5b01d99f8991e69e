"""The built-in optimizers, whose keys can be checked without importing torch.

The functions are the `_target_`s in stored configs, so their names never change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from runner.optim import catalog
from runner.optim.catalog import *  # noqa: F403

if TYPE_CHECKING:
    from runner.optim.bert_adamw import ReferenceAdamW
    from runner.optim.scheduler import Scheduler, SchedulerGroup

__all__ = ["ReferenceAdamW", "Scheduler", "SchedulerGroup"]
__all__ += catalog.__all__

_NEED_TORCH = {
    "ReferenceAdamW": "bert_adamw",
    "Scheduler": "scheduler",
    "SchedulerGroup": "scheduler",
}


def __getattr__(name: str) -> Any:
    if name in _NEED_TORCH:
        return getattr(import_module(f"{__name__}.{_NEED_TORCH[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
