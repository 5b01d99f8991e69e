"""What the backends for a user's function and a user's command share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from runner.analysis.observations import Observation, Status, Trial
from runner.analysis.study_result import metric_on_test
from runner.base import console
from runner.base.code_fingerprint import changed_files
from runner.base.files import display_path, writing_to
from runner.base.secrets import redact
from runner.importers.column_names import standard_name
from runner.store.run_folder import STUDY_PLAN, locked
from runner.study.backends.base import Backend
from runner.study.store import LoggedRun, read_log, read_plan


class ExternalBackend(Backend):
    def open(self) -> None:
        self.enter_context(locked(self.space.folder))
        self._unfinished = [run for run in read_log(self.space.folder) if not run.finished]

    def finished_in(self, folders: Sequence[Path]) -> Iterator[Observation]:
        space = self.space
        entries = [{**space.fixed, **entry.params} for entry in space.entries]
        for study in (path.parent for top in folders for path in sorted(top.rglob(STUDY_PLAN))):
            plan = read_plan(study)
            if plan.command != self.command or not (plan.command or plan.function):
                continue
            if plan.question.get("study.length") != space.keys.length:
                continue
            # Two patterns may read two different numbers.
            if plan.score and space.keys.score not in (None, plan.score):
                continue
            changed = changed_files(plan.code, self.fingerprint())
            longest = (plan.question.get("study.max_length") or 1) / space.keys.max_length
            for run in read_log(study):
                tuned = {key.name: key.as_value(run.params.get(key.name)) for key in space.tuned}
                keys = {k: v for k, v in run.params.items() if k not in ("lr", "seed", *tuned)}
                values = tuple((name, value) for name, value in tuned.items() if value is not None)
                length, size = float(f"{run.length * longest:.12g}"), 1.0
                if space.keys.proxy:
                    key, sizes = space.keys.proxy
                    size = keys[key] / sizes[-1] if keys.get(key) in sizes else math.inf
                    keys[key] = space.fixed[key]
                usable = run.finished and keys in entries and len(values) == len(tuned)
                if usable and run.status != "pending" and max(length, size) <= 1:
                    rate, seed = run.trial.rate, run.trial.seed
                    trial = Trial(entries.index(keys), rate, seed, length, values, size)
                    if changed:
                        self.changed_since_reused[trial] = changed
                    yield Observation(trial, run.status, metrics=run.metrics)

    def move_unfinished_aside(self) -> None:
        self._move_aside(self._unfinished)

    def _move_displaced_aside(self) -> None:
        """A study with no score is planned anew, so a folder may pass to another run."""
        if not self._unfinished:
            return
        planned = {(run.number, run.trial) for run in read_log(self.space.folder)}
        self._move_aside([r for r in self._unfinished if (r.number, r.trial) not in planned])

    def _move_aside(self, runs: Sequence[LoggedRun]) -> None:
        folder, self._unfinished = self.space.folder, []
        own = [folder / str(run.number) for run in runs]
        if old := [path for path in own if any(path.glob("*"))]:
            aside = next(p for n in count(1) if not (p := folder / "replaced" / str(n)).exists())
            with writing_to(folder):
                aside.mkdir(parents=True)
                for path in old:
                    path.rename(aside / path.name)
            console.say(
                f"Runs that had not finished start anew. Their files are in {display_path(aside)}"
            )

    def _make_folder(self, run: LoggedRun, folder: Path | None = None) -> Path:
        folder = folder or self.space.folder / str(run.number)
        with writing_to(self.space.folder):
            folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _params(self, run: LoggedRun, folder: Path) -> dict[str, Any]:
        """What the user's code is given."""
        params = {**run.params, "dir": str(folder)}
        if full := self.space.keys.length:
            share = run.length * self.space.keys.max_length
            # Down, to stay within the budget, but 0.29 * 100 is 28.999999999999996.
            params["length"] = max(1, math.floor(round(share * full, 6)))
        return params

    def _metric_on_test(self) -> tuple[str, str]:
        """Our name for the metric on the test split, and a spelling to look for."""
        metric = self.space.compare.metric
        return metric_on_test(metric), metric_on_test(standard_name(metric))

    def _scored(self, run: LoggedRun, metrics: Mapping[str, float]) -> Observation:
        finite = math.isfinite(metrics[self.space.compare.metric])
        status: Status = "completed" if finite else "diverged"
        return Observation(
            run.trial, status, cost=run.trial.cost, metrics=metrics, folder=str(run.number)
        )

    def _failed(self, run: LoggedRun, error: str) -> Observation:
        return Observation(
            run.trial, "failed", cost=run.trial.cost, folder=str(run.number), error=redact(error)
        )
