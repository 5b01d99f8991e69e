"""Find which learning-rate schedule is best for a model, and whether the difference is real."""

from runner.api import run
from runner.tasks import BatchResult

__all__ = ["BatchResult", "run"]
