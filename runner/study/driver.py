"""The study's one loop: ask the planner, train, log, repeat."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from functools import partial
from itertools import groupby
from typing import Any

from threadpoolctl import threadpool_limits

from runner.analysis.observations import Observation, Trial
from runner.analysis.study_result import StudyResult, StudyStatus, task_label
from runner.base import console, ranks
from runner.base.errors import FailFast, RunnerError
from runner.base.files import write_json
from runner.store.records import write_record
from runner.store.run_folder import STUDY, STUDY_PLAN, removed_if_empty
from runner.store.secrets_file import save_secrets
from runner.study.backends.base import Backend
from runner.study.code_changes import check_code
from runner.study.plan import earlier_verdict, plan_and_log
from runner.study.planner import Round
from runner.study.progress import StudyProgress
from runner.study.result import result_of_tasks, study_result
from runner.study.store import (
    LoggedRun,
    Plan,
    TrialLog,
    read_log,
)
from runner.study.tasks import Task, next_round


def run_study(backend: Backend) -> StudyResult:
    """Begin the study, or go on from its log. However it ends, study.json says where it stands."""
    folder = backend.space.folder
    plan, logged = backend.on_rank_zero(partial(plan_and_log, backend))
    backend.require_same_entries(logged)
    if kept := backend.on_rank_zero(partial(earlier_verdict, folder, plan, logged)):
        return kept
    with removed_if_empty(folder), backend:
        backend.open()
        # Again, now that no other process can add to it.
        logged = logged and backend.on_rank_zero(partial(read_log, folder))
        logged = backend.reread(plan, logged)
        check_code(backend, plan, logged)
        backend.on_rank_zero(partial(save_secrets, folder, plan.words))
        # First, since the plan is what marks the folder's other files as ours.
        backend.on_rank_zero(partial(write_record, folder / STUDY_PLAN, plan))
        study = _Study(backend, plan, TrialLog(folder, logged))
        try:
            study.run()
        except BaseException as error:
            study.save("failed" if isinstance(error, Exception | FailFast) else "interrupted")
            raise
        return study.save("completed")


class _Study:
    def __init__(self, backend: Backend, plan: Plan, log: TrialLog) -> None:
        self._backend, self._space, self._plan, self._log = backend, backend.space, plan, log
        numbers = range(len(self._space.tasks))
        self._tasks = [Task(self._space, n, plan.budget, backend.workers) for n in numbers]

    def run(self) -> None:
        rounds = [list(runs) for _, runs in groupby(self._log, lambda run: run.round)]
        unfinished = [runs for runs in rounds if not all(run.finished for run in runs)]
        with closing(StudyProgress(self._space, self._plan.budget, self._tasks)) as progress:
            while True:
                result, asked = self._backend.on_rank_zero(partial(self._decide, bool(unfinished)))
                if unfinished:
                    runs = unfinished.pop(0)
                elif asked:
                    params = {trial: self._params(trial) for trial in asked.trials}
                    runs = self._log.add_round(asked.stage, params)
                else:
                    return
                progress.begin_round(runs, result)
                self._train(runs, progress)

    def save(self, status: StudyStatus) -> StudyResult:
        observations, results = self._observations(), []
        with _one_thread():
            for task in self._tasks:
                task.observe(observations)
                results.append(study_result(task.space, task.fit, status))
        result = result_of_tasks(results, self._plan.budget)
        if not ranks.rank():
            write_json(self._space.folder / STUDY, result)
        return result

    def _decide(self, has_work: bool) -> tuple[StudyResult, Round | None]:
        """The answer so far and, unless there is work left from before, the next round."""
        result = self.save("running")
        if has_work:
            return result, None
        with _one_thread():
            asked = next_round(self._tasks, self._plan.budget)
        if not asked and any(t.pace.out_of_time and not t.fit.decided for t in self._tasks):
            console.say("The study ends here: another run would not end within study.max_time.")
        return result, asked

    def _observations(self) -> list[Observation]:
        runs = [*self._plan.reused, *self._log]
        return [
            run.observation(self._space.compare.metric) for run in runs if run.status != "pending"
        ]

    def _params(self, trial: Trial) -> dict[str, Any]:
        own = self._space.entries[trial.entry].params
        return {
            **self._space.fixed,
            **own,
            **dict(trial.tuned),
            "lr": trial.rate,
            "seed": trial.seed,
        }

    def _train(self, runs: list[LoggedRun], progress: StudyProgress) -> None:
        task = self._tasks[self._space.entries[runs[0].entry].task]
        # Two for each entry, since one rate or one entry may fail alone.
        enough = min(max(4, 2 * len(task.members)), len(runs))
        statuses = {run.status for run in self._log if run.entry in task.members}
        unproven = not statuses & {"completed", "diverged"}
        # Our own sweep stops by itself, once the runs that it has begun have ended.
        fail_fast = self._space.sweep.fail_fast and not self._backend.built_in
        new, ended, began = {run.trial for run in runs if not run.finished}, [], time.monotonic()
        with closing(self._backend.train(runs)) as observations:
            for observation in (each for each in observations if each.trial in new):
                self._log.record(observation)
                ended.append(observation)
                task.pace.record(began, ended)
                # Our own runs end a stack at a time, so only a whole round tells their pace.
                timed = len(ended) == len(new) or (
                    len(ended) >= enough and not self._backend.built_in
                )
                progress.advance(observation.cost, timed)
                if observation.status == "failed" and fail_fast:
                    raise FailFast
                if unproven and len(ended) == enough:
                    _require_one_to_work(ended, task_label(task.space.tasks[0].setting))


def _one_thread() -> AbstractContextManager[object]:
    """The model's matrices are small, and more threads would only change their rounding."""
    return threadpool_limits(1, "blas")  # type: ignore[no-any-return]


def _require_one_to_work(first: Sequence[Observation], task: str) -> None:
    errors = [run.error for run in first if run.status == "failed"]
    if errors and not any(run.status in ("completed", "diverged") for run in first):
        runs = console.count(len(errors), "run") + (f" on {task}" if task else "")
        raise RunnerError(
            f"The study's first {runs} all failed: {errors[0]}",
            "Mend that, and give the same command again.",
        )
