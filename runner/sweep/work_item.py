"""Training the runs of a sweep that belong together, in this process or in a worker."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from runner.base import console
from runner.base.errors import Fatal, first_line
from runner.config.job import Job
from runner.stacking.kept_recordings import KeptRecordings
from runner.stacking.probe import build_checked_stack
from runner.store.run_folder import previous_run
from runner.store.secrets_file import load_secrets
from runner.store.summary import Summary
from runner.store.sweep_manifest import Unit
from runner.sweep.launch_context import Wrapper
from runner.training import devices
from runner.training.shared_services import Services
from runner.training.train import train

# For each job that was attempted, by its number: its summary, or None if it failed.
Outcomes = dict[int, Summary | None]
# The outcomes and, if a failure has broken CUDA in this process, the work left for another one.
Trained = tuple[Outcomes, list["WorkItem"] | None]


@dataclass(frozen=True)
class WorkItem:
    """A unit's jobs, as a worker gets them."""

    jobs: dict[int, Job]
    # Set if they train as one stack.
    stack: Unit | None
    wrapper: Wrapper

    @property
    def first(self) -> Job:
        return next(iter(self.jobs.values()))

    def train(self, services: Services, kept: KeptRecordings) -> Trained:
        # This may be a new process, or another machine.
        load_secrets(self.first.folder)
        trained: Trained = self.wrapper(partial(self._train, services, kept))
        return trained

    def separately(self, numbers: Iterable[int]) -> list["WorkItem"]:
        """These of its runs, each on its own."""
        return [WorkItem({n: self.jobs[n]}, None, self.wrapper) for n in numbers]

    def _train(self, services: Services, kept: KeptRecordings) -> Trained:
        jobs = list(self.jobs.values())
        whole = not self.stack or services.processes.on_rank_zero(partial(_stack_is_intact, jobs))
        if (self.stack or len(jobs) > 1) and whole:
            stacker = partial(build_checked_stack, self.stack, kept) if self.stack else None
            try:
                summaries = train(jobs, services, stacker, quiet=True)
                return {n: s for n, s in zip(self.jobs, summaries, strict=True) if s}, None
            except Fatal:
                raise
            except Exception as error:
                # Alone, a run that is not at fault finishes, and one that is gets its own error.
                reason = first_line(error) or type(error).__name__
                if len(jobs) > 1:
                    console.warn(f"{len(jobs)} runs that trained together go on alone: {reason}")
                else:
                    console.warn(f"A run goes on without its recording: {reason}")
            if _cuda_is_broken(services):
                return {}, self.separately(self.jobs)
        outcomes: Outcomes = {}
        for number, job in self.jobs.items():
            if services.stopping():
                break
            outcomes[number] = attempt(job, services)
            if outcomes[number] is None and job.sweep.fail_fast:
                break
            if outcomes[number] is None and _cuda_is_broken(services):
                return outcomes, self.separately(n for n in self.jobs if n not in outcomes)
        return outcomes, None


def _cuda_is_broken(services: Services) -> bool:
    found = any(services.processes.all_gather(devices.cuda_is_broken()))
    if found and services.processes.size > 1:
        raise Fatal("That error has left CUDA unusable in these processes.", "Start them again.")
    return found


def attempt(job: Job, services: Services) -> Summary | None:
    """Train one job. If it fails, print the error and return None."""
    try:
        return train([job], services, quiet=True)[0]
    except Fatal:
        raise
    except Exception as error:
        console.report(error)
        return None


def _stack_is_intact(jobs: Sequence[Job]) -> bool:
    """False once a member has been resumed alone, since it is then ahead of the others."""
    earlier = filter(None, map(previous_run, jobs))
    return all(run.stack or run.finished or not run.steps for run in earlier)
