"""Find which learning-rate schedule is best for a model, and whether the difference is real."""

from runner.analysis.study_result import StudyResult
from runner.api import compare, run, run_study, run_sweep
from runner.report.comparison_result import Comparison
from runner.store.summary import RunResult
from runner.tasks import BatchResult

__all__ = [
    "BatchResult",
    "Comparison",
    "RunResult",
    "StudyResult",
    "compare",
    "run",
    "run_study",
    "run_sweep",
]
