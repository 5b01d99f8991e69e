"""Find which learning-rate schedule is best for a model, and whether the difference is real."""

from runner.api import compare, run, run_study, run_sweep
from runner.tasks import BatchResult

__all__ = ["BatchResult", "compare", "run", "run_study", "run_sweep"]
