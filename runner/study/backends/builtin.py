"""A study's runs as jobs of our own loop: each round goes to one `Sweep`, or to the launcher."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, product
from pathlib import Path
from typing import Any, TypeVar

from runner.analysis import grouping
from runner.analysis.observations import Observation, Status, Trial
from runner.analysis.study_model.tuned_key import TunedKey
from runner.analysis.study_result import task_label
from runner.base import console
from runner.base.code_fingerprint import Fingerprint
from runner.base.errors import ConfigError, first_line, show
from runner.config.job import Job
from runner.config.key_roles import FINGERPRINT, Role, keys_with
from runner.config.overrides import key_of, without
from runner.config.same_experiment import within
from runner.config.sections import CompareKeys, LoggerKeys, StudyKeys
from runner.config.short_runs import shorten, shortest_share, why_not_shorter
from runner.hydra_app.command_line import CommandLine
from runner.hydra_app.parse_overrides import expand, single_value, swept_keys
from runner.hydra_app.plugins import hand_to_launcher, is_ours
from runner.hydra_app.sweep_composer import SweepComposer
from runner.store.code_changes import changed_since
from runner.store.results import Result, collect, ours
from runner.store.run_folder import previous_run, require_same_data
from runner.store.summary import Summary
from runner.store.sweep_manifest import wandb_group_of
from runner.study.backends import builtin_keys
from runner.study.backends.base import Backend, TrainFunction, refuse_command_keys
from runner.study.intervals import take_intervals
from runner.study.space import EntrySpec, Space, TaskSpec, refuse_compare_tune, refuse_swept
from runner.study.store import LoggedRun, read_log
from runner.sweep.job_checks import distinct, warn_once
from runner.sweep.launch_context import Wrapper

T = TypeVar("T")

_USUAL_ENTRIES = "scheduler=one_cycle,cosine,wsd,constant"
_SCHEDULER_KEYS = {"scheduler", "scheduler._target_"}
_TASK_KEYS = keys_with(Role.PROBLEM | Role.LENGTH)
# What the study chooses. `lr_scale` is here so that a sweep over it can be reused.
_CHOSEN = CompareKeys(tune=("optimizer.lr", "lr_scale"))


class BuiltInBackend(Backend):
    built_in = True

    @staticmethod
    def accepts(words: Sequence[str], train: TrainFunction | None) -> bool:
        return True

    def __init__(self, words: Sequence[str], train: TrainFunction | None = None) -> None:
        super().__init__(words, train)
        plain, tuned = take_intervals(words, "optimizer.lr")
        builtin_keys.require_tunable(tuned)
        self._request = request = CommandLine(plain)
        folder, expanded = request.sweep_folder(), request.expanded()
        refuse_command_keys(keys := request.section(StudyKeys, "study"))
        if keys.length:
            raise ConfigError(
                "study.length is only for your own script or function.",
                "Our trainer's length is trainer.max_steps or trainer.max_epochs.",
            )
        refuse_swept(swept := swept_keys(expanded), "optimizer.lr")
        refuse_compare_tune(compare := request.section(CompareKeys, "compare"))
        task_keys = _TASK_KEYS if compare.by is None else compare.by
        if all(within(key, task_keys) for key in swept) and not request.keys & _SCHEDULER_KEYS:
            expanded = [job for own in expanded for job in expand({}, [_USUAL_ENTRIES, *own], None)]
            swept = ["scheduler", *swept]
        self._here = is_ours(request.config)
        self._composer = _Composer(request.context, request.config)
        with builtin_keys.in_the_middle(tuned):
            jobs = self._composer.read(expanded)
        for job in jobs:
            _require_a_rate_to_tune(job)

        from runner.sweep.driver import Sweep

        self._sweep = Sweep(self._composer, ["study", *words])
        with builtin_keys.in_the_middle(tuned):
            groups = _by_task(distinct(self._checked(jobs)))
        self._jobs = [result.job for group in groups for result in group]
        entries = [
            _entry(label, result.job, swept, keys.min_length, tuned, task)
            for task, labels in enumerate(grouping.label_entries(groups, _CHOSEN))
            for label, result in zip(labels, groups[task], strict=True)
        ]
        first = self._jobs[0]
        sections = (keys, first.compare, first.sweep)
        self.space = Space(entries, folder, *sections, first.seed, _tasks(groups), tuned)
        self._require_a_val_split()
        self._require_usable_intervals()
        self._warned = False

    def open(self) -> None:
        self.enter_context(self._sweep).lock()
        warn_once(self._jobs)
        self.enter_context(self._request.multirun())

    def train(self, runs: Sequence[LoggedRun]) -> Generator[Observation]:
        # Finished runs too: a stack that was stopped goes on with all its members.
        sweep, jobs = self._sweep, {}
        for run in runs:
            try:
                jobs[run.trial] = self._job(run.trial)
            except ConfigError as error:
                if not self._warned:
                    console.warn(f"Some runs are left out: {first_line(error)}")
                self._warned = True
                yield Observation(run.trial, "refused", cost=0, error=first_line(error))
        if not jobs:
            return
        waiting = dict(zip(sweep.add(list(jobs.values())), jobs, strict=True))
        added, left = sweep.jobs, sweep.updates_left()
        if self._here:
            sweep.pack(spread=True)
            with closing(sweep.train(left)) as units:
                for outcomes in units:
                    for number, summary in outcomes.items():
                        # A run that a signal stopped has not ended.
                        if not summary or summary.finished:
                            yield self._observe(waiting.pop(number), number, added[number])
        else:
            placed, request = sweep.hand_over(), self._request
            # A launcher numbers its jobs in a row.
            for _, row in groupby(enumerate(left), lambda pair: pair[1] - pair[0]):
                in_row = {number: placed[number] for _, number in row}
                hand_to_launcher(request.context, request.task, request.config, in_row)
        for number, trial in waiting.items():
            yield self._observe(trial, number, added[number])

    def finished_in(self, folders: Sequence[Path]) -> Iterator[Observation]:
        names = [key.name for key in self.space.tuned]
        settings = {
            _identity(_as_result(job), names): (entry, 1.0) for entry, job in enumerate(self._jobs)
        }
        for entry, spec in enumerate(self.space.entries if folders else ()):
            for length in {spec.shortest, max(spec.shortest, 0.25)} - {1}:
                with suppress(ConfigError):
                    short = self._job(Trial(entry, spec.start, self.space.first_seed, length))
                    settings[_identity(_as_result(short), names)] = entry, length
        found = collect(folders)
        in_studies = [s / run.folder for s in found.studies for run in read_log(s) if run.folder]
        for run in ours([*found.runs, *collect(in_studies).runs]):
            if (identity := _identity(run, names)) not in settings or run.job.peak == 0:
                continue
            entry, length = settings[identity]
            job = self._jobs[entry]
            rate = float(f"{run.job.peak / job.lr_scale:.12g}") if run.job.peak else None
            same_data = run.summary.has_same_data(job.data_fingerprint) or _data_follows_seed(job)
            own = [key for key in self.space.tuned if key.name in self.space.entries[entry].keys]
            tuned = builtin_keys.values_in(run, own, length)
            if same_data and (rate or run.job.lr_scale == job.lr_scale) and len(tuned) == len(own):
                trial = Trial(entry, rate, run.seed, length, tuned)
                metrics = {k: v for k, v in run.metrics.items() if k not in run.stale}
                status: Status = "diverged" if run.status == "diverged" else "completed"
                if changed := changed_since(run.summary, self.fingerprint()):
                    self.changed_since_reused[trial] = changed
                yield Observation(trial, status, metrics=metrics)

    def fingerprint(self) -> Fingerprint:
        found = map(self._sweep.services.user_code.fingerprint, self._jobs)
        return {name: digest for each in found for name, digest in each.items()}

    def train_again(self, run: LoggedRun, folder: Path) -> Observation:
        result = self._sweep.train_again(self._job(run.trial), run.folder, folder)
        if not isinstance(result, Result):
            return Observation(run.trial, "failed", error=result.reason)
        return Observation(run.trial, self._status(result), metrics=result.metrics)

    def require_same_entries(self, logged: Sequence[LoggedRun]) -> None:
        """One run of each entry is checked against its folder, as a resumed run is."""
        for run in {run.entry: run for run in logged if run.folder}.values():
            job = replace(self._job(run.trial), folder=self.space.folder / str(run.folder))
            self.on_rank_zero(partial(previous_run, job))

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        return self._sweep.on_rank_zero(work)

    def wandb_group(self) -> tuple[LoggerKeys, str]:
        return self._jobs[0].logger, wandb_group_of(self.space.folder)

    def _job(self, trial: Trial) -> Job:
        chosen = [f"seed={trial.seed}"]
        if trial.rate:
            chosen.insert(0, f"optimizer.lr={trial.rate!r}")
        full, spec = self._jobs[trial.entry], self.space.entries[trial.entry]
        words = [*spec.with_values(_own_words(full), trial.tuned), *chosen]
        chosen += [word for word in words if key_of(word) in spec.keys]
        if "trainer.stop_if_dead" not in map(key_of, words):
            words.append("trainer.stop_if_dead=true")
        if trial.length < 1:
            # A tuned number of updates must shrink too.
            if any(isinstance(value, int) for _, value in trial.tuned):
                (full,) = self._checked([self._composer.compose(words)])
            keys = shorten(full, trial.length)
            words = without(words, "trainer.max_epochs", *keys)
            words += [f"{key}={show(value)}" for key, value in keys.items()]
            chosen.append(f"trainer.max_steps={keys['trainer.max_steps']}")
        (job,) = self._checked([self._composer.compose(words)])
        setting = filter(None, [task_label(self.space.tasks[spec.task].setting)])
        return replace(job, name=" ".join([spec.label, *setting, *chosen]))

    def _checked(self, jobs: Sequence[Job]) -> list[Job]:
        with self._sweep.services.processes.sharing_errors():
            return self._composer.check(jobs, self._sweep.services, here=self._here)

    def _observe(self, trial: Trial, number: int, job: Job) -> Observation:
        result, metric = self._sweep.result(number), self.space.compare.metric
        folder = os.path.relpath(result.folder, self.space.folder)
        if not isinstance(result, Result):
            return Observation(
                trial, "failed", cost=trial.length, folder=folder, error=result.reason
            )
        # Another process may have loaded its data.
        require_same_data(job, result.summary, job.folder)
        if metric in result.stale:
            raise ConfigError(
                f"compare.metric={metric} is not final: {job.name} {result.lacks(metric)}.",
                "Log it at the run's end too.",
            )
        if result.status == "completed" and metric not in result.metrics:
            names = [name for name in result.metrics if not name.startswith("test/")]
            raise ConfigError(
                f"compare.metric={metric} is not a metric of these runs.",
                f"Use one of: {', '.join(names)}.",
            )
        status, cost = self._status(result), trial.length
        if status == "diverged":
            # A run that diverged, or was ended as dead, counts for what it used.
            cost *= min(1, result.summary.steps / (result.summary.planned_steps or 1))
        return Observation(
            trial,
            status,
            cost=cost,
            metrics=result.metrics,
            folder=folder,
            error=result.summary.error,
            warnings=result.summary.warnings,
        )

    def _status(self, result: Result) -> Status:
        has_score = result.value(self.space.compare.metric) is not None
        return "completed" if result.status == "completed" and has_score else "diverged"

    def _require_a_val_split(self) -> None:
        metric, services = self.space.compare.metric, self._sweep.services
        for job in (job for job in self._jobs if job.steps):
            if metric.startswith("val/") and not job.callbacks and not services.data(job).val:
                raise ConfigError(
                    f"compare.metric={metric}, but the runs have no val split.",
                    "Hold one out (trainer.val_fraction=0.1), or use compare.metric=train/loss.",
                )

    def _require_usable_intervals(self) -> None:
        """Only a corner of the box may be refused, as where a warmup and a decay overlap."""
        for entry, spec in enumerate(self.space.entries):
            own = [key for key in self.space.tuned if key.name in spec.keys]
            for key, place in product(own, (0.15, 0.85)):
                refusals = []
                for others in (0.5, 0, 1):
                    tuned = tuple((k.name, k.value(place if k is key else others)) for k in own)
                    try:
                        self._job(Trial(entry, spec.start, self.space.first_seed, 1.0, tuned))
                        break
                    except ConfigError as error:
                        refusals.append(first_line(error))
                else:
                    raise ConfigError(
                        f"The interval of {key.name} holds values that {spec.label} cannot take: "
                        f"{refusals[0]}",
                        "Narrow it.",
                    )


class _Composer(SweepComposer):
    def wrapper(self, job: Job) -> Wrapper:
        return partial(_without_denormals, super().wrapper(job))


def _without_denormals(wrapper: Wrapper, work: Callable[[], Any]) -> Any:
    """A scan's highest rates kill a network, and its numbers decay to below 1e-38, where a CPU
    computes several times slower. They count as 0 here."""
    import torch

    torch.set_flush_denormal(True)
    try:
        return wrapper(work)
    finally:
        torch.set_flush_denormal(False)


def _require_a_rate_to_tune(job: Job) -> None:
    if job.branch_from:
        raise ConfigError(
            f"branch_from={job.branch_from} ties the runs to one seed, and a study needs many.",
            "Leave it out, or sweep the branches with -m.",
        )
    if job.peak == 0:
        raise ConfigError(
            "A study cannot start from a rate of 0.", "Raise optimizer.lr or lr_scale."
        )


def _as_result(job: Job) -> Result:
    """What the job's result will be, as far as grouping looks."""
    examples = job.timeline.examples_seen(job.updates)
    summary = Summary(planned_steps=job.updates, planned_examples=examples)
    return Result.of(job, summary)


def _own_words(job: Job) -> list[str]:
    words = without(job.origin.overrides, "seed", "optimizer.lr")
    return [word for word in words if not within(key_of(word), ["study"])]


def _data_follows_seed(job: Job) -> bool:
    return any(within(k, ["data"]) and "${seed}" in f for k, f in job.origin.formulas.items())


def _identity(run: Result, tuned: Sequence[str]) -> str:
    resolved = grouping.with_formulas(run, _CHOSEN).experiment.resolved
    return grouping.text_without(resolved, ("seed", FINGERPRINT, *_CHOSEN.tune, *tuned))


def _by_task(jobs: Sequence[Job]) -> list[list[Result]]:
    """Apart wherever a sweep would rank them apart."""
    results = [grouping.with_formulas(_as_result(job), _CHOSEN) for job in jobs]
    keys = replace(jobs[0].compare, tune=_CHOSEN.tune)
    # A job whose data could not be read has no length, and must not be a task for that.
    if len(grouping.into_rankings([each for each in results if each.job.steps], keys)) <= 1:
        return [results]
    return [ours(group) for group in grouping.into_rankings(results, keys)]


def _tasks(groups: Sequence[Sequence[Result]]) -> list[TaskSpec]:
    keys = replace(groups[0][0].job.compare, tune=_CHOSEN.tune)
    settings = grouping.describe_settings([group[0] for group in groups], keys)
    return [
        TaskSpec(
            {k: v for k, v in own.items() if any(other.get(k, v) != v for other in settings)},
            grouping.subject(group),
        )
        for own, group in zip(settings, groups, strict=True)
    ]


def _entry(
    label: str,
    job: Job,
    swept: Sequence[str],
    min_length: float,
    tuned: Sequence[TunedKey],
    task: int,
) -> EntrySpec:
    words = [word for word in _own_words(job) if not within(key_of(word), ["sweep", "compare"])]
    params = dict(filter(None, (single_value(word) for word in words if key_of(word) in swept)))
    start, shortest = job.lr if job.peak else None, max(min_length, shortest_share(job))
    why = why_not_shorter(job) if min_length < 1 and job.steps else None
    own = [key for key in tuned if key.name in map(key_of, words)]
    names, shares = tuple(key.name for key in own), builtin_keys.shares_of_the_run(job, own)
    words = [*job.origin.flags, *words]
    return EntrySpec(label, params, start, words, shortest, why, names, shares, task)
