"""Training one unit of a sweep, in whichever process it falls to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from hydra.types import HydraContext
from omegaconf import DictConfig

from runner import console
from runner.config.compose import as_hydra_job, result_of
from runner.config.job import Job
from runner.errors import Fatal
from runner.records.folder import previous_run
from runner.records.summary import Summary
from runner.training.plan import Services
from runner.training.train import train

# For each job that was attempted, by its number: its summary, or None if it failed.
Results = dict[int, Summary | None]


@dataclass(frozen=True)
class Task:
    jobs: dict[int, Job]
    stacked: bool
    # The first job's whole config, unless the sweep is being resumed without Hydra.
    config: DictConfig | None = None


def perform(task: Task, services: Services, context: HydraContext | None) -> Results:
    work = partial(_perform, task, services)
    if context is None or task.config is None:
        return work()
    first = next(iter(task.jobs.values()))
    results: Results = result_of(as_hydra_job(context, task.config, first.folder, work))
    return results


def _perform(task: Task, services: Services) -> Results:
    jobs = list(task.jobs.values())
    stacked = task.stacked and services.processes.lead(partial(_still_a_stack, jobs))
    if len(jobs) > 1 and stacked == task.stacked:
        try:
            summaries = train(jobs, services, stacked=stacked, brief=True)
            return {n: s for n, s in zip(task.jobs, summaries, strict=True) if s}
        except Fatal:
            raise
        except Exception as error:
            # Alone, a run that is not at fault finishes, and one that is gets its own error.
            reason = str(error).partition("\n")[0] or type(error).__name__
            console.warn(f"{len(jobs)} runs that trained together go on alone: {reason}")
    results: Results = {}
    for number, job in task.jobs.items():
        if services.stopping():
            break
        results[number] = attempt(partial(train, [job], services, brief=True))
        if results[number] is None and job.settings.sweep.fail_fast:
            break
    return results


def attempt(work: Callable[[], Sequence[Summary | None]]) -> Summary | None:
    """Report a failure when it happens, and carry on."""
    try:
        return work()[0]
    except Fatal:
        raise
    except Exception as error:
        console.report(error)
        return None


def _still_a_stack(jobs: Sequence[Job]) -> bool:
    """Not once a member has gone on alone: the others no longer stand where it does."""
    earlier = filter(None, map(previous_run, jobs))
    return all(run.stack or run.finished or not run.steps for run in earlier)
