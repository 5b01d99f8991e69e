"""What the backends for a user's function and a user's command share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.analysis.observations import Observation, Status
from runner.analysis.study_result import metric_on_test
from runner.base.files import writing_to
from runner.base.secrets import redact
from runner.importers.column_names import standard_name
from runner.store.run_folder import STUDY_PLAN, locked
from runner.study.backends.base import Backend
from runner.study.store import LoggedRun, read_log, read_plan


class ExternalBackend(Backend):
    def open(self) -> None:
        self.enter_context(locked(self.space.folder))

    def finished_in(self, folders: Sequence[Path]) -> Iterator[Observation]:
        space = self.space
        entries = [{**space.fixed, **entry.params} for entry in space.entries]
        for study in (path.parent for top in folders for path in sorted(top.rglob(STUDY_PLAN))):
            plan = read_plan(study)
            if plan.command != self.command or not (plan.command or plan.function):
                continue
            for run in read_log(study):
                keys = {
                    key: value for key, value in run.params.items() if key not in ("lr", "seed")
                }
                if run.finished and keys in entries and run.status != "pending":
                    trial = run.trial._replace(entry=entries.index(keys))
                    yield Observation(trial, run.status, metrics=run.metrics)

    def _make_folder(self, run: LoggedRun) -> Path:
        folder = self.space.folder / str(run.number)
        with writing_to(self.space.folder):
            folder.mkdir(exist_ok=True)
        return folder

    def _params(self, run: LoggedRun) -> dict[str, Any]:
        """What the user's code is given."""
        return {**run.params, "dir": str(self._make_folder(run))}

    def _wanted_metrics(self) -> dict[str, str]:
        """The metric and its twin on the test split, each with a spelling to look for."""
        metric = self.space.compare.metric
        return {metric_on_test(metric): metric_on_test(standard_name(metric)), metric: metric}

    def _scored(self, run: LoggedRun, metrics: Mapping[str, float]) -> Observation:
        finite = math.isfinite(metrics[self.space.compare.metric])
        status: Status = "completed" if finite else "diverged"
        return Observation(
            run.trial, status, cost=run.length, metrics=metrics, folder=str(run.number)
        )

    def _failed(self, run: LoggedRun, error: str) -> Observation:
        return Observation(
            run.trial, "failed", cost=run.length, folder=str(run.number), error=redact(error)
        )
