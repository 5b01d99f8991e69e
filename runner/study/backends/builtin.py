"""A study's runs as jobs of our own loop: each round goes to one `Sweep`, or to the launcher."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from runner.analysis import grouping
from runner.analysis.observations import Observation, Status, Trial
from runner.base import console
from runner.base.code_fingerprint import Fingerprint
from runner.base.errors import ConfigError, first_line, show
from runner.config.experiment import within
from runner.config.job import Job
from runner.config.overrides import key_of, without
from runner.config.roles import FINGERPRINT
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
from runner.study.backends.base import Backend, TrainFunction, refuse_command_keys
from runner.study.space import EntrySpec, Space, refuse_swept, require_only_the_rate_tuned
from runner.study.store import LoggedRun, read_log
from runner.sweep.job_checks import distinct, warn_once
from runner.sweep.launch_context import Wrapper

T = TypeVar("T")

_USUAL_ENTRIES = "scheduler=one_cycle,cosine,wsd,constant"
# What the study chooses. `lr_scale` is here so that a sweep over it can be reused.
_CHOSEN = CompareKeys(tune=("optimizer.lr", "lr_scale"))


class BuiltInBackend(Backend):
    built_in = True

    @staticmethod
    def accepts(words: Sequence[str], train: TrainFunction | None) -> bool:
        return True

    def __init__(self, words: Sequence[str], train: TrainFunction | None = None) -> None:
        super().__init__(words, train)
        self._request = request = CommandLine(list(words))
        folder, expanded = request.sweep_folder(), request.expanded()
        refuse_command_keys(keys := request.section(StudyKeys, "study"))
        if keys.length:
            raise ConfigError(
                "study.length is only for your own script or function.",
                "Our trainer's length is trainer.max_steps or trainer.max_epochs.",
            )
        refuse_swept(swept := swept_keys(expanded), "optimizer.lr")
        require_only_the_rate_tuned(request.section(CompareKeys, "compare"))
        if not swept and not request.keys & {"scheduler", "scheduler._target_"}:
            expanded, swept = expand({}, [_USUAL_ENTRIES, *expanded[0]], None), ["scheduler"]
        self._here = is_ours(request.config)
        self._composer = _Composer(request.context, request.config)
        jobs = self._composer.read(expanded)
        for job in jobs:
            _require_tunable(job)

        from runner.sweep.driver import Sweep

        self._sweep = Sweep(self._composer, ["study", *request.words])
        self._jobs = jobs = distinct(self._checked(jobs))
        results = [grouping.with_formulas(_as_result(job), _CHOSEN) for job in jobs]
        (labels,) = grouping.label_entries([results], _CHOSEN)
        entries = [_entry(*pair, swept, keys.min_length) for pair in zip(labels, jobs, strict=True)]
        first, subject = jobs[0], grouping.subject(results)
        self.space = Space(entries, folder, keys, first.compare, first.sweep, first.seed, subject)
        self._require_one_question(results)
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
        settings = {
            _identity(_as_result(job)): (entry, 1.0) for entry, job in enumerate(self._jobs)
        }
        for entry, spec in enumerate(self.space.entries if folders else ()):
            for length in {spec.shortest, max(spec.shortest, 0.25)} - {1}:
                with suppress(ConfigError):
                    short = self._job(Trial(entry, spec.start, self.space.first_seed, length))
                    settings[_identity(_as_result(short))] = entry, length
        found = collect(folders)
        in_studies = [s / run.folder for s in found.studies for run in read_log(s) if run.folder]
        for run in ours([*found.runs, *collect(in_studies).runs]):
            if (identity := _identity(run)) not in settings or run.job.peak == 0:
                continue
            entry, length = settings[identity]
            job = self._jobs[entry]
            rate = float(f"{run.job.peak / job.lr_scale:.12g}") if run.job.peak else None
            same_data = run.summary.has_same_data(job.data_fingerprint) or _data_follows_seed(job)
            if same_data and (rate or run.job.lr_scale == job.lr_scale):
                trial = Trial(entry, rate, run.seed, length)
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
        full = self._jobs[trial.entry]
        words = [*_own_words(full), *chosen]
        if "trainer.stop_if_dead" not in map(key_of, words):
            words.append("trainer.stop_if_dead=true")
        if trial.length < 1:
            keys = shorten(full, trial.length)
            words = without(words, "trainer.max_epochs", *keys)
            words += [f"{key}={show(value)}" for key, value in keys.items()]
            chosen.append(f"trainer.max_steps={keys['trainer.max_steps']}")
        (job,) = self._checked([self._composer.compose(words)])
        return replace(job, name=" ".join([self.space.entries[trial.entry].label, *chosen]))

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

    def _require_one_question(self, results: Sequence[Result]) -> None:
        metric, services = self.space.compare.metric, self._sweep.services
        sound = [result for result in results if result.job.steps]
        for job in (result.job for result in sound):
            if metric.startswith("val/") and not job.callbacks and not services.data(job).val:
                raise ConfigError(
                    f"compare.metric={metric}, but the runs have no val split.",
                    "Hold one out (trainer.val_fraction=0.1), or use compare.metric=train/loss.",
                )
        if len(grouping.into_rankings(sound, replace(self.space.compare, tune=_CHOSEN.tune))) > 1:
            raise ConfigError(
                "These entries differ in their data, model, task or budget, and a study has one "
                "answer.",
                "Make a study of each. To race them all the same, add compare.by=[].",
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


def _require_tunable(job: Job) -> None:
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


def _identity(run: Result) -> str:
    resolved = grouping.with_formulas(run, _CHOSEN).experiment.resolved
    return grouping.text_without(resolved, ("seed", FINGERPRINT, *_CHOSEN.tune))


def _entry(label: str, job: Job, swept: Sequence[str], min_length: float) -> EntrySpec:
    words = [word for word in _own_words(job) if not within(key_of(word), ["sweep", "compare"])]
    params = dict(filter(None, (single_value(word) for word in words if key_of(word) in swept)))
    start, shortest = job.lr if job.peak else None, max(min_length, shortest_share(job))
    why = why_not_shorter(job) if min_length < 1 and job.steps else None
    return EntrySpec(label, params, start, [*job.origin.flags, *words], shortest, why)
