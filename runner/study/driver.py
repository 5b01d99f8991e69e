"""The study's one loop: ask the planner, train, log, repeat."""

import math
import shlex
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from pathlib import Path

from runner.analysis.observations import Observation
from runner.analysis.study_result import StudyResult, StudyStatus
from runner.base import console, ranks
from runner.base.errors import ConfigError, FailFast, RunnerError
from runner.base.files import absolute, display_path, write_json
from runner.config.compare_checks import sign_of
from runner.store.records import write_record
from runner.store.run_folder import STUDY, STUDY_PLAN, removed_if_empty
from runner.store.secrets_file import save_secrets
from runner.study import planner
from runner.study.backends.base import Backend
from runner.study.code_changes import check_code
from runner.study.result import study_result
from runner.study.store import LoggedRun, Plan, TrialLog, earlier_plan, read_log, require_room
from runner.study.types import Question
from runner.tracking.progress import StudyProgress

_RUNS_AN_ENTRY = 50


def run_study(backend: Backend) -> StudyResult:
    """Begin the study, or go on from its log. However it ends, study.json says where it stands."""
    folder = backend.space.folder
    plan, logged = backend.on_rank_zero(partial(_plan_and_log, backend))
    backend.require_same_entries(logged)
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
        keys = self._space.keys
        self._question = Question(
            starts=[entry.start for entry in self._space.entries],
            budgets=plan.budgets,
            sign=sign_of(self._space.compare),
            margin=keys.margin.amount if keys.margin else None,
            relative=bool(keys.margin and keys.margin.of_peak),
            lr_range=keys.lr_range,
            seed=self._space.first_seed,
        )

    def run(self) -> None:
        space, budget = self._space, self._plan.budgets[-1]
        entries = console.count(len(space.entries), "entry", "entries")
        console.say(
            f"Study of {entries}, in at most {budget:,} runs, in {display_path(space.folder)}"
        )
        rounds = [list(runs) for _, runs in groupby(self._log, lambda run: run.round)]
        unfinished = [runs for runs in rounds if not all(run.finished for run in runs)]
        with closing(StudyProgress(budget)) as progress:
            while runs := unfinished.pop(0) if unfinished else self._next_round():
                result = self.save("running")
                progress.begin(runs[0].stage, result["recommended"], runs[0].number, len(runs))
                self._train(runs, progress)

    def save(self, status: StudyStatus) -> StudyResult:
        observations = self._observations()
        answer = planner.answer(self._question, observations)
        result = study_result(self._space, self._plan.budgets[-1], observations, answer, status)
        if not ranks.rank():
            write_json(self._space.folder / STUDY, result)
        return result

    def _observations(self) -> list[Observation]:
        metric = self._space.compare.metric
        return [run.observation(metric) for run in self._plan.reused] + self._log.observations(
            metric
        )

    def _next_round(self) -> list[LoggedRun]:
        if not (asked := planner.next_round(self._question, self._observations())):
            return []
        entries, fixed = self._space.entries, self._space.fixed
        params = {
            trial: {**fixed, **entries[trial.entry].params, "lr": trial.rate, "seed": trial.seed}
            for trial in asked.trials
        }
        return self._log.add_round(asked.stage, params)

    def _train(self, runs: list[LoggedRun], progress: StudyProgress) -> None:
        # Two for each entry, since one rate or one entry may fail alone.
        enough = min(max(4, 2 * len(self._space.entries)), len(runs))
        unproven = not any(run.status in ("completed", "diverged") for run in self._log)
        ended = []
        # Our own sweep stops by itself, once the runs that it has begun have ended.
        fail_fast = self._space.sweep.fail_fast and not self._backend.built_in
        with closing(self._backend.train(runs)) as observations:
            for observation in observations:
                self._log.record(observation)
                progress.advance()
                ended.append(observation)
                if observation.status == "failed" and fail_fast:
                    raise FailFast
                if unproven and len(ended) == enough:
                    _require_one_to_work(ended)


def _require_one_to_work(first: Sequence[Observation]) -> None:
    errors = [run.error for run in first if run.status == "failed"]
    if errors and not any(run.status in ("completed", "diverged") for run in first):
        raise RunnerError(
            f"The study's first {console.count(len(errors), 'run')} all failed: {errors[0]}",
            "Mend that, and give the same command again.",
        )


def _plan_and_log(backend: Backend) -> tuple[Plan, list[LoggedRun]]:
    """What is asked now, joined with what the folder holds."""
    plan = _new_plan(backend)
    require_room(backend.space.folder, plan)
    logged = read_log(backend.space.folder)
    # Mending a script may well change its command, and a study with no score has nothing to lose.
    if logged and not (backend.built_in or any(run.finished for run in logged)):
        logged = []
    elif earlier := earlier_plan(backend.space.folder, plan):
        plan.budgets, plan.reused = sorted({*earlier.budgets, *plan.budgets}), earlier.reused
        return plan, logged
    plan.reused = _reused_runs(backend)
    return plan, logged


def _new_plan(backend: Backend) -> Plan:
    space = backend.space
    keys, entries = space.keys, space.entries
    budget = keys.max_runs or _RUNS_AN_ENTRY * len(entries)
    if budget < len(entries):
        raise ConfigError(
            f"study.max_runs={budget} is less than a run for each of {len(entries)} entries.",
            f"Raise it. An answer usually takes about {30 * len(entries)}.",
        )
    question = {
        "entries": [entry.label for entry in entries],
        "their settings": dict(space.fixed),
        "starting rates": [entry.start for entry in entries],
        "seed": space.first_seed,
        "compare.metric": space.compare.metric,
        "compare.mode": "min" if sign_of(space.compare) > 0 else "max",
        "study.margin": keys.margin and [keys.margin.amount, keys.margin.of_peak],
        "study.lr_range": keys.lr_range and list(keys.lr_range),
        "study.length": keys.length,
        "study.reuse": list(keys.reuse),
        "command": backend.command and shlex.join(backend.command),
    }
    return Plan(
        question,
        [budget],
        backend.words,
        working_folder=str(Path.cwd()),
        folder=str(space.folder),
        command=backend.command,
        function=backend.function,
        fixed=dict(space.fixed),
        typed=dict(backend.typed),
    )


def _reused_runs(backend: Backend) -> list[LoggedRun]:
    keys, metric = backend.space.keys, backend.space.compare.metric
    for name in keys.reuse:
        if not absolute(name).is_dir():
            raise ConfigError(f"study.reuse holds {name}, which is not a folder.", "Correct it.")
    low, high = keys.lr_range or (0, math.inf)
    found = {}
    for run in backend.finished_in(list(map(absolute, keys.reuse))):
        entry, rate, seed, length = run.trial
        if (metric in run.metrics or run.status == "diverged") and low <= (rate or low) <= high:
            score = run.metrics[metric] if run.status == "completed" else None
            found[run.trial] = LoggedRun(
                entry,
                {"lr": rate, "seed": seed},
                length,
                stage="reused",
                status="diverged" if score is None else "completed",
                metrics={metric: score},
            )
    if found:
        console.say(f"Reusing {console.count(len(found), 'earlier run')}.")
    elif keys.reuse:
        console.warn(f"study.reuse holds no run of these entries with {metric}, so none is reused.")
    return list(found.values())
