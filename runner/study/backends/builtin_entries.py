"""A study of our own trainer: its entries and tasks, and the job that trains a trial."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, product
from typing import Any

from runner.analysis import grouping
from runner.analysis.observations import Trial
from runner.analysis.study_model.target import Target
from runner.analysis.study_model.tuned_key import TunedKey
from runner.analysis.study_result import task_label
from runner.base.errors import ConfigError, first_line, show
from runner.config.job import Job
from runner.config.key_roles import Role, keys_with
from runner.config.overrides import key_of, without
from runner.config.same_experiment import flatten, within
from runner.config.sections import CompareKeys, StudyKeys
from runner.config.short_runs import shorten, shortest_share, why_not_shorter
from runner.hydra_app.command_line import CommandLine
from runner.hydra_app.parse_overrides import expand, single_value, swept_keys
from runner.hydra_app.plugins import is_ours
from runner.hydra_app.sweep_composer import SweepComposer
from runner.store.results import Result, ours
from runner.store.summary import Summary
from runner.study.backends import builtin_keys
from runner.study.backends.base import refuse_command_keys
from runner.study.intervals import take_intervals
from runner.study.space import EntrySpec, Space, TaskSpec, refuse_compare_tune, refuse_swept
from runner.study.targets import length_target, size_target
from runner.sweep.job_checks import distinct
from runner.sweep.launch_context import Wrapper

_USUAL_ENTRIES = "scheduler=one_cycle,cosine,wsd,constant"
_SCHEDULER_KEYS = {"scheduler", "scheduler._target_"}
_TASK_KEYS = keys_with(Role.PROBLEM | Role.LENGTH)
# What the study chooses. `lr_scale` is here so that a sweep over it can be reused.
CHOSEN = CompareKeys(tune=("optimizer.lr", "lr_scale"))


class Entries:
    """Making it checks all that can be checked, and writes nothing."""

    def __init__(self, words: Sequence[str]) -> None:
        plain, tuned = take_intervals(words, "optimizer.lr")
        builtin_keys.require_tunable(tuned)
        self.request = request = CommandLine(plain)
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
        self.here = is_ours(request.config)
        self._composer = _Composer(request.context, request.config)
        with builtin_keys.in_the_middle(tuned):
            jobs = self._composer.read(expanded)
            # From here on, an entry's job has the largest proxy. The target may not fit in memory.
            proxy = _proxy_target(keys, jobs, [*swept, *(key.name for key in tuned)])
            if proxy:
                jobs = self._composer.read([_with(own, proxy) for own in expanded])
        for job in jobs:
            _require_a_rate_to_tune(job)

        from runner.sweep.driver import Sweep

        self.sweep = Sweep(self._composer, ["study", *words])
        with builtin_keys.in_the_middle(tuned):
            groups = _by_task(distinct(self._checked(jobs)))
        # Each entry's job, at full length.
        self.jobs = [result.job for group in groups for result in group]
        entries = [
            _entry(label, result.job, swept, keys, tuned, task)
            for task, labels in enumerate(grouping.label_entries(groups, CHOSEN))
            for label, result in zip(labels, groups[task], strict=True)
        ]
        first = self.jobs[0]
        sections = (keys, first.compare, first.sweep)
        tasks = _tasks(groups, keys, proxy)
        self.space = Space(entries, folder, *sections, first.seed, tasks, tuned)
        self._require_usable_proxies()
        self._require_a_val_split()
        self._require_usable_intervals()

    def job(self, trial: Trial) -> Job:
        chosen = [f"seed={trial.seed}"]
        if trial.rate:
            chosen.insert(0, f"optimizer.lr={trial.rate!r}")
        full, spec = self.jobs[trial.entry], self.space.entries[trial.entry]
        values = dict(trial.tuned) | self.space.proxy_value(trial)
        words = [*spec.with_values(_own_words(full), values.items()), *chosen]
        chosen += [word for word in words if key_of(word) in (*spec.keys, *values)]
        if "trainer.stop_if_dead" not in map(key_of, words):
            words.append("trainer.stop_if_dead=true")
        if (share := trial.length * self.space.keys.max_length) < 1:
            # A tuned number of updates must shrink too.
            if any(isinstance(value, int) for _, value in trial.tuned):
                (full,) = self._checked([self._composer.compose(words)])
            keys = shorten(full, share)
            words = without(words, "trainer.max_epochs", *keys)
            words += [f"{key}={show(value)}" for key, value in keys.items()]
            chosen.append(f"trainer.max_steps={keys['trainer.max_steps']}")
        (job,) = self._checked([self._composer.compose(words)])
        setting = filter(None, [task_label(self.space.tasks[spec.task].setting)])
        # A short run of one task may also serve as a full run of a shorter task.
        short = trial.length < 1 and job.timeline.total_steps not in self._longest_runs
        return replace(job, name=" ".join([spec.label, *setting, *chosen]), short=short)

    @cached_property
    def _longest_runs(self) -> set[int]:
        """The updates of each entry's longest runs."""
        jobs, share = [job for job in self.jobs if job.steps], self.space.keys.max_length
        if share < 1:
            return {shorten(job, share)["trainer.max_steps"] for job in jobs}
        return {job.timeline.total_steps for job in jobs}

    def begin_round(self) -> None:
        """A composed config is far larger than its job, and a study may have thousands."""
        self._composer.forget_jobs()

    def _checked(self, jobs: Sequence[Job]) -> list[Job]:
        with self.sweep.services.processes.sharing_errors():
            return self._composer.check(jobs, self.sweep.services, here=self.here)

    def _require_a_val_split(self) -> None:
        metric, services = self.space.compare.metric, self.sweep.services
        for job in (job for job in self.jobs if job.steps):
            if metric.startswith("val/") and not job.callbacks and not services.data(job).val:
                raise ConfigError(
                    f"compare.metric={metric}, but the runs have no val split.",
                    "Hold one out (trainer.val_fraction=0.1), or use compare.metric=train/loss.",
                )

    def _require_usable_proxies(self) -> None:
        sizes = self.space.keys.proxy[1] if self.space.keys.proxy else ()
        for (entry, spec), size in product(enumerate(self.space.entries), sizes[:-1]):
            self.job(Trial(entry, spec.start, self.space.first_seed, size=size / sizes[-1]))

    def _require_usable_intervals(self) -> None:
        """Only a corner of the box may be refused, as where a warmup and a decay overlap."""
        for entry, spec in enumerate(self.space.entries):
            own = [key for key in self.space.tuned if key.name in spec.keys]
            for key, place in product(own, (0.15, 0.85)):
                refusals = []
                for others in (0.5, 0, 1):
                    tuned = tuple((k.name, k.value(place if k is key else others)) for k in own)
                    try:
                        self.job(Trial(entry, spec.start, self.space.first_seed, 1.0, tuned))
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


def _proxy_target(keys: StudyKeys, jobs: Sequence[Job], varied: Sequence[str]) -> Target | None:
    if not keys.proxy:
        return None
    key = keys.proxy[0]
    if not within(key, [*keys_with(Role.PROBLEM | Role.LENGTH)]):
        raise ConfigError(
            f"study.proxy holds {key}, which is no size of the model or its data.",
            "Use a key like model.width or model.layers.",
        )
    return size_target(keys, [dict(flatten(job.config)).get(key) for job in jobs], varied)


def _with(words: Sequence[str], proxy: Target) -> list[str]:
    """The overrides with the largest proxy in the target's place, and any `+` kept."""
    key = next((w.partition("=")[0] for w in words if key_of(w) == proxy.key), proxy.key)
    return [*without(words, proxy.key), f"{key}={show(proxy.largest)}"]


def as_result(job: Job) -> Result:
    """What the job's result will be, as far as grouping looks."""
    examples = job.timeline.examples_seen(job.updates)
    summary = Summary(planned_steps=job.updates, planned_examples=examples)
    return Result.of(job, summary)


def _own_words(job: Job) -> list[str]:
    words = without(job.origin.overrides, "seed", "optimizer.lr")
    return [word for word in words if not within(key_of(word), ["study"])]


def _by_task(jobs: Sequence[Job]) -> list[list[Result]]:
    """Apart wherever a sweep would rank them apart."""
    results = [grouping.with_formulas(as_result(job), CHOSEN) for job in jobs]
    keys = replace(jobs[0].compare, tune=CHOSEN.tune)
    # A job whose data could not be read has no length, and must not be a task for that.
    if len(grouping.into_rankings([each for each in results if each.job.steps], keys)) <= 1:
        return [results]
    return [ours(group) for group in grouping.into_rankings(results, keys)]


def _tasks(
    groups: Sequence[Sequence[Result]], study: StudyKeys, proxy: Target | None
) -> list[TaskSpec]:
    if proxy:
        for result in chain.from_iterable(groups):
            result.experiment.spelled[proxy.key] = show(proxy.value)
    keys = replace(groups[0][0].job.compare, tune=CHOSEN.tune)
    settings = grouping.describe_settings([group[0] for group in groups], keys)
    return [
        TaskSpec(
            {k: v for k, v in own.items() if any(other.get(k, v) != v for other in settings)},
            grouping.subject(group),
            _targets([result.job for result in group], study, proxy),
        )
        for own, group in zip(settings, groups, strict=True)
    ]


def _targets(jobs: Sequence[Job], keys: StudyKeys, proxy: Target | None) -> tuple[Target, ...]:
    first = jobs[0]
    passes = first.updates / first.timeline.steps_per_epoch if first.examples else None
    targets = [replace(proxy, passes=passes)] if proxy else []
    if keys.max_length < 1:
        unit, full = "updates", first.updates
        if any(job.updates != full for job in jobs):
            unit, full = "examples", first.timeline.examples_seen(full)
        targets.insert(0, length_target(keys, unit, full, passes))
    for job in jobs if targets else ():
        if not job.peak or (keys.max_length < 1 and why_not_shorter(job)):
            why = why_not_shorter(job) or f"{job.scheduler.part} has no peak rate"
            raise ConfigError(
                f"A study cannot forecast this: {why}.",
                "Use another schedule, or leave out study.max_length and study.proxy.",
            )
    return tuple(targets)


def _entry(
    label: str,
    job: Job,
    swept: Sequence[str],
    keys: StudyKeys,
    tuned: Sequence[TunedKey],
    task: int,
) -> EntrySpec:
    words = [word for word in _own_words(job) if not within(key_of(word), ["sweep", "compare"])]
    params = dict(filter(None, (single_value(word) for word in words if key_of(word) in swept)))
    start = job.lr if job.peak else None
    shortest = min(1.0, max(keys.min_length, shortest_share(job) / keys.max_length))
    why = why_not_shorter(job) if keys.min_length < 1 and job.steps else None
    own = [key for key in tuned if key.name in map(key_of, words)]
    names, shares = tuple(key.name for key in own), builtin_keys.shares_of_the_run(job, own)
    words = [*job.origin.flags, *words]
    return EntrySpec(label, params, start, words, shortest, why, names, shares, task)
