"""Checking every job of a sweep before the first one trains. Importing this loads no torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from runner.base import console
from runner.base.errors import ConfigError
from runner.config.compare_checks import require_known_keys, require_metric_among, sign_of
from runner.config.job import Job, Notice
from runner.config.overrides import key_of
from runner.config.same_experiment import experiment_of
from runner.tasks import logged_by

if TYPE_CHECKING:
    from runner.training.shared_services import Services


def require_comparable(jobs: Sequence[Job]) -> None:
    keys = jobs[0].compare
    sign_of(keys)
    require_known_keys(keys, {key for job in jobs for key in experiment_of(job).resolved})
    if all(job.task.built_in and not job.callbacks for job in jobs):
        require_metric_among(
            keys, {name for job in jobs for name in logged_by(job.task.name, job.metrics)}
        )


def check_with_data(job: Job, services: "Services", strict: bool = False, here: bool = True) -> Job:
    """Find the mistakes that need its data, and how long it is.

    If a user's code raises, the job gets no steps: it fails when its turn comes, and the rest
    go on. `strict` raises that exception instead. Only a job that will train `here` needs
    its device.
    """
    from runner.optim.param_groups import sort_parameters
    from runner.training.build_parts import build_model
    from runner.training.checkpoint.branch import find_parent
    from runner.training.checks.job import check_job
    from runner.training.devices import place

    try:
        if here:
            place(job.trainer, services.gpu)
        checked = check_job(job, services)
        model = repr([job.config.get(key) for key in ("data", "task", "model", "param_groups")])
        if job.model.built_in and model not in services.checked_models:
            sort_parameters(job.param_groups, build_model(job, services.data(job)))
            services.checked_models.add(model)
        if not job.branch_from:
            return checked
        parent = find_parent(checked)
    except (Exception, SystemExit) as error:
        if strict or isinstance(error, ConfigError):
            raise
        return replace(job, steps=range(0))
    notices = (*checked.notices, *map(Notice, parent.warnings))
    return replace(checked, steps=range(parent.step + 1, checked.updates + 1), notices=notices)


def distinct(jobs: Sequence[Job]) -> list[Job]:
    first: dict[str, Job] = {}
    for job in jobs:
        first.setdefault(experiment_of(job).identity, job)
    return list(first.values())


def differences(jobs: Sequence[Job]) -> list[list[str]]:
    """For each job, the overrides that set it apart."""
    shared = set.intersection(*(set(job.origin.overrides) for job in jobs))
    return [[w.lstrip("+") for w in job.origin.overrides if w not in shared] for job in jobs]


def named(jobs: Sequence[Job]) -> list[Job]:
    """Name each job by the overrides that set it apart, like `cosine optimizer.lr=0.1 seed=2`."""
    result = []
    for job, words in zip(jobs, differences(jobs), strict=True):
        name = " ".join(
            w.partition("=")[2] if key_of(w) in job.origin.choices else w for w in words
        )
        result.append(replace(job, name=job.name or name or job.option(job.scheduler.part)))
    return result


def overview(jobs: Sequence[Job], asked: int) -> str:
    updates = sum(job.updates for job in jobs)
    text = f"{console.count(len(jobs), 'run')}, {console.count(updates, 'update')}"
    if asked > len(jobs):
        text += f" (of {asked:,} jobs, {asked - len(jobs):,} repeat another's experiment)"
    return text


def warn_once(jobs: Sequence[Job]) -> None:
    """Print each of the jobs' warnings once. That a key has no effect is said only if it has
    none in any job that sets it."""
    for notice in dict.fromkeys(notice for job in jobs for notice in job.notices):
        having = [j for j in jobs if notice.idle in [o.lstrip("+") for o in j.origin.overrides]]
        if all(notice in job.notices for job in having):
            console.warn(notice.text)
