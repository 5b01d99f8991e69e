"""Running a sweep's plan in this process, one job after another."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from tqdm import tqdm

from runner import console
from runner.config.job import Job
from runner.errors import WriteError
from runner.metrics import describe
from runner.records.folder import locked, previous_run
from runner.records.progress import bar
from runner.records.summary import Summary
from runner.sweep.manifest import Abandoned
from runner.training.plan import Services, plan_run
from runner.training.train import train

Work = Callable[[], Summary]


def execute(
    jobs: Sequence[Job],
    lengths: Sequence[int],
    services: Services,
    around: Callable[[int, Work], Summary] = lambda index, work: work(),
) -> None:
    """Skip finished jobs, continue broken ones and retry failed ones.

    `lengths` are in updates, for the estimate of the time left. `around` wraps each job.
    """
    left = {}
    for index, job in enumerate(jobs):
        previous = previous_run(job)
        if not (previous and previous.finished):
            left[index] = max(1, lengths[index] - (previous.steps if previous else 0))
    done = len(jobs) - len(left)
    if done:
        console.say(f"{done:,} of {console.count(len(jobs), 'run')} had finished already.")
    pace = _Pace(sum(left.values()))
    with closing(bar("sweep", len(jobs), done, timed=False)) as progress:
        for index, updates in left.items():
            job = jobs[index]
            outcome = attempt(job, partial(around, index, partial(train, job, services, True)))
            done += 1
            time_left = pace.after(updates)
            progress.set_postfix_str(time_left, refresh=False)
            progress.update()
            ending = f"  ({time_left})" if progress.disable and done < len(jobs) else ""
            console.say(f"[{done}/{len(jobs)}] {job.name}: {result_line(job, outcome)}{ending}")
            services.stop.raise_if_requested()
            if outcome is None and job.settings.sweep.fail_fast:
                raise Abandoned


def attempt(job: Job, work: Work) -> Summary | None:
    """Report a failure when it happens, and carry on. A full disk would fail every job."""
    try:
        return work()
    except WriteError:
        raise
    except Exception as error:
        console.report(error)
        return None


def result_line(job: Job, summary: Summary | None) -> str:
    if summary is None:
        return "failed"
    if summary.status == "diverged":
        return f"diverged: {summary.error}"
    if summary.status != "completed":
        return f"{summary.status} after step {summary.steps:,}"
    split = "val" if "val/loss" in summary.metrics else "train"
    names = dict.fromkeys([f"{split}/loss", f"{split}/acc", job.settings.compare.metric])
    return describe(summary.metrics, *names)


def continue_sweep(folder: Path, jobs: Sequence[Job]) -> None:
    services = Services()
    with locked(folder):
        execute(jobs, [_length(job, services) for job in jobs], services)


def _length(job: Job, services: Services) -> int:
    previous = previous_run(job)
    if previous and previous.planned_steps:
        return previous.planned_steps
    try:
        return plan_run(job, services).schedule.end
    except Exception:
        return 1  # It is reported when the job's turn comes.


class _Pace:
    def __init__(self, updates: int) -> None:
        self._left, self._clock = updates, time.monotonic()
        self._samples: list[tuple[int, float]] = []

    def after(self, updates: int) -> str:
        before, self._clock = self._clock, time.monotonic()
        self._samples.append((updates, self._clock - before))
        self._left -= updates
        # The first job also pays for imports.
        made, seconds = map(sum, zip(*(self._samples[1:] or self._samples), strict=True))
        return f"about {tqdm.format_interval(self._left * seconds / made)} left"
