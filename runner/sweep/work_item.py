"""Training one unit of a sweep, in whichever process it falls to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from runner.base import console
from runner.base.errors import Fatal, first_line
from runner.config.job import Job
from runner.stacking.engine import build_stack
from runner.store.run_folder import previous_run
from runner.store.summary import Summary
from runner.store.sweep_manifest import Unit
from runner.sweep.launch_context import Wrapper
from runner.training import devices
from runner.training.shared_services import Services
from runner.training.train import train

# For each job that was attempted, by its number: its summary, or None if it failed.
Outcomes = dict[int, Summary | None]
# And, if a failure has spoiled this process's GPU, the runs that are left for another process.
Performed = tuple[Outcomes, list["WorkItem"] | None]


@dataclass(frozen=True)
class WorkItem:
    """A unit's jobs, as a worker gets them."""

    jobs: dict[int, Job]
    # If they train as one.
    stack: Unit | None
    wrapper: Wrapper

    def perform(self, services: Services) -> Performed:
        performed: Performed = self.wrapper(partial(self._train, services))
        return performed

    def apart(self, numbers: Iterable[int]) -> list["WorkItem"]:
        """These of its runs, each on its own."""
        return [WorkItem({n: self.jobs[n]}, None, self.wrapper) for n in numbers]

    def _train(self, services: Services) -> Performed:
        jobs = list(self.jobs.values())
        whole = not self.stack or services.processes.on_rank_zero(partial(_still_a_stack, jobs))
        if len(jobs) > 1 and whole:
            stacker = partial(build_stack, self.stack) if self.stack else None
            try:
                summaries = train(jobs, services, stacker, quiet=True)
                return {n: s for n, s in zip(self.jobs, summaries, strict=True) if s}, None
            except Fatal:
                raise
            except Exception as error:
                # Alone, a run that is not at fault finishes, and one that is gets its own error.
                reason = first_line(error) or type(error).__name__
                console.warn(f"{len(jobs)} runs that trained together go on alone: {reason}")
            if _spoiled(services):
                return {}, self.apart(self.jobs)
        endings: Outcomes = {}
        for number, job in self.jobs.items():
            if services.stopping():
                break
            endings[number] = attempt(job, services)
            if endings[number] is None and job.sweep.fail_fast:
                break
            if endings[number] is None and _spoiled(services):
                return endings, self.apart(n for n in self.jobs if n not in endings)
        return endings, None


def _spoiled(services: Services) -> bool:
    found = any(services.processes.all_gather(devices.cuda_is_broken()))
    if found and services.processes.size > 1:
        raise Fatal("That error has left CUDA unusable in these processes.", "Start them again.")
    return found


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
