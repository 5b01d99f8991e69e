"""The study's one loop: ask the planner, train, log, repeat."""

import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby
from typing import Any

from threadpoolctl import ThreadpoolController

from runner.analysis.observations import Observation, Trial
from runner.analysis.study_result import StudyResult, StudyStatus, task_label
from runner.base import console, ranks
from runner.base.errors import FailFast, RunnerError
from runner.base.files import write_json
from runner.base.malloc_tuning import release_freed_memory
from runner.store.records import write_record
from runner.store.run_folder import STUDY, STUDY_PLAN, removed_if_empty
from runner.store.secrets_file import save_secrets
from runner.study.backends.base import Backend
from runner.study.code_changes import check_code
from runner.study.live_report import redrawing
from runner.study.plan import earlier_verdict, plan_and_log
from runner.study.planner import Round
from runner.study.progress import StudyProgress
from runner.study.result import result_of_tasks
from runner.study.store import (
    LoggedRun,
    Plan,
    TrialLog,
    read_log,
)
from runner.study.tasks import Task, next_round

# In seconds: the answer so far is brought up to date this often within a long round, and at most
# this often where runs overlap, if a free worker would wait meanwhile.
_OLD_ANSWER, _FRESH_ANSWER = 30, 5
# What a round leaves behind grows with the study: its runs' configs and models, which only the
# garbage collector frees, and the planner's matrices. From so many runs on, that is worth a pause.
_LONG_STUDY = 200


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
            drawn = backend.space.keys.report and not ranks.rank()
            with redrawing(folder / STUDY) if drawn else nullcontext():
                study.run()
        except BaseException as error:
            study.save("failed" if isinstance(error, Exception | FailFast) else "interrupted")
            raise
        result = study.save("completed")
    # For the report to be drawn in.
    study.release_memory()
    return result


@dataclass
class _OpenRound:
    """A round with runs that this command has yet to see end."""

    runs: list[LoggedRun]
    task: Task
    # Whether no run of its task had given a score when it began.
    unproven: bool
    began: float
    ended: list[Observation] = field(default_factory=list)

    @property
    def pending(self) -> set[Trial]:
        return {r.trial for r in self.runs if not r.finished} - {r.trial for r in self.ended}


class _Study:
    def __init__(self, backend: Backend, plan: Plan, log: TrialLog) -> None:
        self._backend, self._space, self._plan, self._log = backend, backend.space, plan, log
        numbers = range(len(self._space.tasks))
        self._tasks = [Task(self._space, n, plan.budget, backend.workers) for n in numbers]
        self._open: list[_OpenRound] = []
        # The answer so far, unless it is out of date.
        self._so_far: StudyResult | None = None
        self._saved_at, self._unsaved = time.monotonic(), False
        backend.while_waiting = lambda: self._unsaved and self.save("running")

    def run(self) -> None:
        rounds = [list(runs) for _, runs in groupby(self._log, lambda run: run.round)]
        unfinished = [runs for runs in rounds if not all(run.finished for run in runs)]
        backend = self._backend
        workers = None if backend.built_in else backend.workers
        progress = StudyProgress(self._space, self._plan.budget, self._tasks, workers)
        with closing(progress):
            while True:
                result, asked = backend.on_rank_zero(partial(self._decide, bool(unfinished)))
                if unfinished:
                    self._log.reopen(runs := unfinished.pop(0))
                elif asked:
                    params = {trial: self._params(trial) for trial in asked.trials}
                    runs = self._log.add_round(asked.stage, params)
                elif self._open:
                    self._train(progress)
                    continue
                else:
                    return
                self._begin(runs)
                self.release_memory()
                progress.begin_round(runs, result, math.fsum(run.cost for run in self._log))
                if not (backend.overlaps and (unfinished or self._free > 0)):
                    self._train(progress)

    def save(self, status: StudyStatus) -> StudyResult:
        self._observe()
        results = []
        with _one_thread():
            for task in self._tasks:
                results.append(task.result(status))
        result = result_of_tasks(results, self._plan.budget)
        if not ranks.rank():
            write_json(self._space.folder / STUDY, result)
        self._so_far, self._saved_at, self._unsaved = result, time.monotonic(), False
        return result

    def release_memory(self) -> None:
        if sum(1 for _ in self._log) >= _LONG_STUDY:
            release_freed_memory()

    @property
    def _free(self) -> int:
        return self._backend.room([trial for each in self._open for trial in each.pending])

    def _decide(self, has_work: bool) -> tuple[StudyResult, Round | None]:
        """The answer so far and, unless there is work left from before, the next round."""
        result = self._so_far or self.save("running")
        if has_work or self._free <= 0:
            return result, None
        self._observe()
        with _one_thread():
            free = self._free if self._backend.overlaps else None
            asked = next_round(self._tasks, self._plan.budget, free)
        over = not (asked or self._open)
        if over and any(t.pace.out_of_time and not t.fit.decided for t in self._tasks):
            console.say("The study ends here: another run would not end within study.max_time.")
        return result, asked

    def _observe(self) -> None:
        runs, metric = [*self._plan.reused, *self._log], self._space.compare.metric
        ended = [run.observation(metric) for run in runs if run.status != "pending"]
        pending = {run.trial: run.stage for run in runs if run.status == "pending"}
        for task in self._tasks:
            task.observe(ended, pending)

    def _params(self, trial: Trial) -> dict[str, Any]:
        own = self._space.entries[trial.entry].params
        return {
            **self._space.fixed,
            **own,
            **dict(trial.tuned),
            **self._space.proxy_value(trial),
            "lr": trial.rate,
            "seed": trial.seed,
        }

    def _begin(self, runs: list[LoggedRun]) -> None:
        task = self._tasks[self._space.entries[runs[0].entry].task]
        statuses = {run.status for run in self._log if run.entry in task.members}
        unproven = not statuses & {"completed", "diverged"}
        self._open.append(_OpenRound(runs, task, unproven, time.monotonic()))

    def _train(self, progress: StudyProgress) -> None:
        """Until the open round has ended or, where runs overlap, a worker has nothing to do."""
        rounds = {trial: each for each in self._open for trial in each.pending}
        runs = [r for each in self._open for r in each.runs if r.finished or r.trial in rounds]
        with closing(self._backend.train(runs)) as observations:
            for observation in (each for each in observations if each.trial in rounds):
                self._record(observation, rounds[observation.trial], progress)
        self._open = [each for each in self._open if each.pending and self._backend.overlaps]

    def _record(self, run: Observation, round: _OpenRound, progress: StudyProgress) -> None:
        backend, task, ended = self._backend, round.task, round.ended
        for each in self._tasks:
            each.plan_for(backend.workers)
        self._log.record(run)
        self._unsaved = True
        if not backend.overlaps or time.monotonic() > self._saved_at + _FRESH_ANSWER:
            self._so_far = None
        ended.append(run)
        if backend.overlaps:
            task.pace.record_one(run, backend.seconds.pop(run.trial, None))
        else:
            task.pace.record(round.began, ended)
        # Two for each entry, since one rate or one entry may fail alone.
        enough = min(max(4, 2 * len(task.members)), len(round.runs))
        # Our own runs end a stack at a time, so only a whole round tells their pace.
        timed = not round.pending or (len(ended) >= enough and not backend.built_in)
        progress.advance(run.cost, timed)
        # Our own sweep stops by itself, once the runs that it has begun have ended.
        if run.status == "failed" and self._space.sweep.fail_fast and not backend.built_in:
            raise FailFast
        if round.unproven and len(ended) == enough:
            _require_one_to_work(ended, task_label(task.space.tasks[0].setting))
        if time.monotonic() > self._saved_at + _OLD_ANSWER and not ranks.rank():
            self.save("running")


def _one_thread() -> AbstractContextManager[object]:
    """The model's matrices are small, and more threads would only change their rounding."""
    return _blas().limit(limits=1)  # type: ignore[no-any-return]


@cache
def _blas() -> ThreadpoolController:
    """Finding the libraries takes a while. numpy's and scipy's came with this module's imports."""
    return ThreadpoolController().select(user_api="blas")


def _require_one_to_work(first: Sequence[Observation], task: str) -> None:
    errors = [run.error for run in first if run.status == "failed"]
    if errors and not any(run.status in ("completed", "diverged") for run in first):
        runs = console.count(len(errors), "run") + (f" on {task}" if task else "")
        raise RunnerError(
            f"The study's first {runs} all failed: {errors[0]}",
            "Mend that, and give the same command again.",
        )
