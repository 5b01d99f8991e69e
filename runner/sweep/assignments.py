"""Training one unit of a sweep, in whichever process it falls to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from runner.base import console
from runner.base.errors import Fatal, first_line
from runner.config.job import Job
from runner.records.folder import previous_run
from runner.records.manifest import Unit
from runner.records.summary import Summary
from runner.stacking.stacked import assemble
from runner.sweep.host import Wrapper
from runner.training.services import Services
from runner.training.train import train

# For each job that was attempted, by its number: its summary, or None if it failed.
Endings = dict[int, Summary | None]


@dataclass(frozen=True)
class Assignment:
    """A unit's jobs, as a worker gets them."""

    jobs: dict[int, Job]
    # If they train as one.
    stack: Unit | None
    wrapper: Wrapper

    def perform(self, services: Services) -> Endings:
        endings: Endings = self.wrapper(partial(self._train, services))
        return endings

    def _train(self, services: Services) -> Endings:
        jobs = list(self.jobs.values())
        whole = not self.stack or services.processes.lead(partial(_still_a_stack, jobs))
        if len(jobs) > 1 and whole:
            stacker = partial(assemble, self.stack) if self.stack else None
            try:
                summaries = train(jobs, services, stacker, quiet=True)
                return {n: s for n, s in zip(self.jobs, summaries, strict=True) if s}
            except Fatal:
                raise
            except Exception as error:
                # Alone, a run that is not at fault finishes, and one that is gets its own error.
                reason = first_line(error) or type(error).__name__
                console.warn(f"{len(jobs)} runs that trained together go on alone: {reason}")
        endings: Endings = {}
        for number, job in self.jobs.items():
            if services.stopping():
                break
            endings[number] = attempt(job, services)
            if endings[number] is None and job.sweep.fail_fast:
                break
        return endings


def attempt(job: Job, services: Services) -> Summary | None:
    """Report a failure when it happens, and carry on."""
    try:
        return train([job], services, quiet=True)[0]
    except Fatal:
        raise
    except Exception as error:
        console.report(error)
        return None


def _still_a_stack(jobs: Sequence[Job]) -> bool:
    """Not once a member has gone on alone: the others no longer stand where it does."""
    earlier = filter(None, map(previous_run, jobs))
    return all(run.stack or run.finished or not run.steps for run in earlier)
