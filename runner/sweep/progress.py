"""A line for each run of a sweep as it ends, and the time that is left."""

import time
from collections.abc import Iterable, Mapping
from contextlib import closing

from tqdm import tqdm

from runner.base import console
from runner.base.metrics import describe
from runner.config.job import Job
from runner.store.summary import Summary
from runner.tracking.progress import bar


def show_progress(
    jobs: Mapping[int, Job], left: Mapping[int, int], units: Iterable[Mapping[int, Summary | None]]
) -> None:
    """`left` has the updates that each unfinished job has yet to make."""
    done, made, start = len(jobs) - len(left), 0, time.monotonic()
    if done:
        console.say(f"{done:,} of {console.count(len(jobs), 'run')} had finished already.")
    with closing(bar("sweep", len(jobs), done, timed=False)) as progress:
        for outcomes in units:
            numbers = [number for number in outcomes if number in left]
            made += sum(left[number] for number in numbers)
            seconds = (time.monotonic() - start) * (sum(left.values()) / max(1, made) - 1)
            time_left = f"about {tqdm.format_interval(seconds)} left"
            for number in numbers:
                done += 1
                line = f"{jobs[number].name}: {result_line(jobs[number], outcomes[number])}"
                if progress.disable and number == numbers[-1] and done < len(jobs):
                    line += f"  ({time_left})"
                console.say(f"[{done}/{len(jobs)}] {line}")
            progress.set_postfix_str(time_left, refresh=False)
            progress.update(len(numbers))


def result_line(job: Job, summary: Summary | None) -> str:
    if summary is None:
        return "failed"
    if summary.status == "diverged":
        return f"diverged: {summary.error}"
    if summary.status != "completed":
        return f"{summary.status} after step {summary.steps:,}"
    split = "val" if "val/loss" in summary.metrics else "train"
    names = dict.fromkeys([f"{split}/loss", f"{split}/acc", job.compare.metric])
    return describe(summary.metrics, *names)
