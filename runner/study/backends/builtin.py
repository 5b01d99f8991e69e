"""A study's runs as jobs of our own loop: each round goes to one `Sweep`, or to the launcher."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from runner.analysis import grouping
from runner.analysis.answer import Trial
from runner.analysis.findings import Contender
from runner.base import console
from runner.base.errors import ConfigError, first_line
from runner.config.experiment import within
from runner.config.job import Job
from runner.config.overrides import key_of, without
from runner.config.roles import FINGERPRINT
from runner.config.sections import CompareKeys, StudyKeys
from runner.hydra_app.command_line import CommandLine
from runner.hydra_app.parse_overrides import expand, single_value, swept_keys
from runner.hydra_app.plugins import hand_to_launcher, is_ours
from runner.hydra_app.sweep_composer import SweepComposer
from runner.store.migrate.configs import stable_keys
from runner.store.results import Result, collect, ours
from runner.store.run_folder import require_same_data
from runner.store.summary import Summary
from runner.study.backends.base import Ending, Trainer, refuse_swept, refuse_timeout
from runner.sweep.job_checks import distinct, warn_once
from runner.sweep.launch_context import Wrapper

T = TypeVar("T")

_USUAL_ENTRIES = "scheduler=one_cycle,cosine,wsd,constant"
# What the study chooses. `lr_scale` is here so that a sweep over it can be reused.
_CHOSEN = CompareKeys(tune=("optimizer.lr", "lr_scale"))


class StudyTrainer(Trainer):
    def __init__(self, request: CommandLine) -> None:
        super().__init__()
        self._request, self.words, self.folder = request, request.words, request.sweep_folder()
        expanded = request.expanded()
        self.keys = request.section(StudyKeys, "study")
        refuse_timeout(self.keys)
        refuse_swept(swept := swept_keys(expanded), "optimizer.lr")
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
        self.compare, self.seed = jobs[0].compare, jobs[0].seed
        results = [grouping.with_formulas(_as_result(job), _CHOSEN) for job in jobs]
        self._require_one_question(results)
        self.subject = grouping.subject(results)
        (labels,) = grouping.label_entries([results], _CHOSEN)
        self.contenders = [_contender(*pair, swept) for pair in zip(labels, results, strict=True)]
        self._warned = False

    def claim(self) -> None:
        self.enter_context(self._sweep).lock()
        warn_once(self._jobs)
        self.enter_context(self._request.multirun())

    def earlier(self, folders: Sequence[Path]) -> Iterator[tuple[Trial, Ending]]:
        entries = {contender.identity: entry for entry, contender in enumerate(self.contenders)}
        for run in ours(collect(folders).runs):
            entry = entries.get(_identity(grouping.with_formulas(run, _CHOSEN)))
            if entry is not None and run.job.peak != 0:
                job, rate = self._jobs[entry], None
                if run.job.peak:
                    rate = float(f"{run.job.peak / job.lr_scale:.12g}")
                same_data = run.summary.data_fingerprint in (None, job.data_fingerprint)
                same_data = same_data or _data_follows_seed(job)
                if same_data and (rate or run.job.lr_scale == job.lr_scale):
                    metrics = {k: v for k, v in run.summary.metrics.items() if k not in run.stale}
                    yield Trial(entry, rate, run.seed), Ending(run.status, metrics)

    def train(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, Ending]]:
        sweep, jobs = self._sweep, {}
        for trial in trials:
            try:
                jobs[trial] = self._job(trial)
            except ConfigError as error:
                if not self._warned:
                    console.warn(f"Some rates are left out: {first_line(error)}")
                self._warned = True
                yield trial, Ending("refused", {})
        if not jobs:
            return
        waiting = dict(zip(sweep.add(list(jobs.values())), jobs, strict=True))
        added, left = sweep.jobs, sweep.updates_left()
        if self._here:
            sweep.pack(spread=True)
            with closing(sweep.train(left)) as units:
                for endings in units:
                    # A run that a signal stopped has no ending yet.
                    ended = [n for n, summary in endings.items() if not summary or summary.finished]
                    yield from ((waiting.pop(n), self._ending(n, added[n])) for n in ended)
        else:
            placed = sweep.hand_over()
            # A launcher numbers its jobs in a row.
            for _, row in groupby(enumerate(left), lambda pair: pair[1] - pair[0]):
                self._launch({number: placed[number] for _, number in row})
        yield from (
            (trial, self._ending(number, added[number])) for number, trial in waiting.items()
        )

    def lead(self, work: Callable[[], T]) -> T:
        with self._sweep.services.processes.sharing_errors():
            return self._sweep.services.processes.on_rank_zero(work)

    def mirror(self, send: Callable[..., Any]) -> None:
        send(self._jobs[0].logger, self._sweep.wandb_group)

    def _job(self, trial: Trial) -> Job:
        words = _own_words(self._jobs[trial.entry])
        chosen = [*[f"optimizer.lr={trial.rate!r}"] * bool(trial.rate), f"seed={trial.seed}"]
        (job,) = self._checked([self._composer.compose([*words, *chosen])])
        return replace(job, name=" ".join([self.contenders[trial.entry].label, *chosen]))

    def _checked(self, jobs: Sequence[Job]) -> list[Job]:
        with self._sweep.services.processes.sharing_errors():
            return self._composer.check(jobs, self._sweep.services, here=self._here)

    def _launch(self, jobs: dict[int, Job]) -> None:
        request = self._request
        hand_to_launcher(request.context, request.task, request.config, jobs)

    def _ending(self, number: int, job: Job) -> Ending:
        result = self._sweep.result(number)
        if isinstance(result, Result):
            # Another process may have loaded its data.
            require_same_data(job, result.summary, job.folder)
            if (metric := self.compare.metric) in result.stale:
                raise ConfigError(
                    f"compare.metric={metric} is not final: {job.name} {result.lacks(metric)}.",
                    "Log it at the run's end too.",
                )
            folder = os.path.relpath(result.job.folder, self.folder)
            return Ending(result.status, result.summary.metrics, folder)
        return Ending("failed", {}, os.path.relpath(result.folder, self.folder), result.reason)

    def _require_one_question(self, results: Sequence[Result]) -> None:
        metric, services = self.compare.metric, self._sweep.services
        for job in (result.job for result in results if result.job.steps):
            if metric.startswith("val/") and not job.callbacks and not services.data(job).val:
                raise ConfigError(
                    f"compare.metric={metric}, but the runs have no val split.",
                    "Hold one out (trainer.val_fraction=0.1), or use compare.metric=train/loss.",
                )
        sound = [result for result in results if result.job.steps]
        if len(grouping.into_rankings(sound, replace(self.compare, tune=_CHOSEN.tune))) > 1:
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
    chosen = ("seed", FINGERPRINT, *_CHOSEN.tune)
    keys = {key: value for key, value in run.experiment.resolved.items() if key not in chosen}
    return json.dumps(stable_keys(keys), sort_keys=True)


def _contender(label: str, result: Result, swept: Sequence[str]) -> Contender:
    job = result.job
    words = [word for word in _own_words(job) if not within(key_of(word), ["sweep", "compare"])]
    params = dict(filter(None, (single_value(word) for word in words if key_of(word) in swept)))
    start = job.lr if job.peak else None
    return Contender(label, params, start, _identity(result), [*job.origin.flags, *words])
