"""What a study prints before it spends, and as it goes."""

import time
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean

from runner.analysis.study_model.question import typical_cost
from runner.analysis.study_result import StudyResult, task_label
from runner.base import console, ranks
from runner.base.files import display_path
from runner.report.formatting import listing
from runner.report.study_sentences import full_runs, length_in_words
from runner.store.records import write_record
from runner.study.space import EntrySpec, Space
from runner.study.status import OUTLOOK, Outlook, duration
from runner.study.store import LoggedRun
from runner.study.tasks import Task
from runner.tracking.progress import bar


class StudyProgress:
    """A bar with the cost, the leader and the bound. Outside a terminal, a line for each round."""

    def __init__(
        self, space: Space, budget: float, tasks: Sequence[Task], workers: int | None
    ) -> None:
        """`workers` is as in `Outlook`."""
        self._space, self._budget, self._tasks = space, budget, tasks
        self._spent, self._said_the_time = 0.0, False
        self._workers, self._next_outlook = workers, 0.0
        self._write(Outlook(workers))
        _introduce(space, budget)
        self._bar = bar("study", int(budget), timed=False)

    def begin_round(self, runs: Sequence[LoggedRun], so_far: StudyResult, spent: float) -> None:
        self._spent, standing = spent, "no leader yet"
        task = (so_far["tasks"] or [so_far])[self._space.entries[runs[0].entry].task]
        if task["recommended"]:
            standing = f"{task['recommended']} leads"
        elif task["forecast"]:
            standing = "no forecast yet"
        if task["task"]:
            standing += f" on {task_label(task['task'])}"
        if task["bound"] is not None:
            standing += f", bound {task['bound']:.3g}, margin {task['margin']:.3g}"
        if self._bar.disable:
            shares = sorted({run.length * self._space.keys.max_length for run in runs})
            lengths = list(map(length_in_words, shares))
            work = f"{console.count(len(runs), 'run')} at {listing(lengths, 'or')}"
            console.say(f"  cost {self._spent:.1f}, {standing}. Next: {work}")
        self._bar.set_description_str(runs[0].stage, refresh=False)
        self._bar.set_postfix_str(console.printable(standing), refresh=False)
        self.advance(0, timed=False)

    def advance(self, cost: float, timed: bool) -> None:
        """`timed` says that enough runs have ended to tell the pace."""
        self._spent += cost
        self._bar.n = round(self._spent, 1)
        self._bar.refresh()
        paces = [task.pace.seconds(1) or 0 for task in self._tasks]
        if not (all(paces) and (timed or self._said_the_time)):
            return
        budget, each = self._budget, fmean(paces)
        typical = min(budget, typical_cost(len(entry.keys) for entry in self._space.entries))
        # The last run takes its whole time, however many workers there are.
        tail = (self._workers or 1) - 1
        most, usual = (each * (cost - self._spent + tail) for cost in (budget, typical))
        usual *= self._spent < typical
        if (now := time.time()) > self._next_outlook:
            self._next_outlook, limit = now + 1, self._tasks[0].pace.seconds_left
            self._write(Outlook(self._workers, now + min(most, limit), now + usual))
        if not self._said_the_time:
            text = f"At this pace, the rest of the budget takes {duration(most)}."
            if self._spent < typical < budget:
                text += f" A typical study needs about {duration(usual)} more."
            console.say(text)
            self._said_the_time = True

    def close(self) -> None:
        self._bar.close()
        with suppress(OSError):
            (self._space.folder / OUTLOOK).unlink()

    def _write(self, outlook: Outlook) -> None:
        if not ranks.rank():
            write_record(self._space.folder / OUTLOOK, outlook)


def _introduce(space: Space, budget: float) -> None:
    labels = _labels(space.entries)
    console.say(f"Study of {listing(labels)}, in {display_path(space.folder)}")
    rates = "the peak rate of each, from 0.0001 to 10, and further if the best is at an end"
    if space.keys.lr_range:
        rates = "the peak rate of each, from {:g} to {:g}".format(*space.keys.lr_range)
    console.say(f"  It varies {rates if any(e.start for e in space.entries) else 'the seed'}.")
    for key in space.tuned:
        own = _labels([entry for entry in space.entries if key.name in entry.keys])
        console.say(f"  It tunes {key}, for {'each entry' if own == labels else listing(own)}.")
    if space.tasks[1:]:
        tasks = listing([task_label(task.setting) for task in space.tasks])
        console.say(f"  It tunes and judges them apart on each task: {tasks}.")
    spends = f"  It spends at most {full_runs(budget)}"
    if targets := space.tasks[0].targets:
        limits = [f"{each.key}={each.largest:g}" for each in targets if not each.is_length]
        limits += [length_in_words(space.keys.max_length) for each in targets if each.is_length]
        console.say(f"  It forecasts from runs of at most {listing(limits)}. Each counts as one.")
    if (shortest := min(entry.shortest for entry in space.entries)) < 1:
        spends += f", and begins with runs of {length_in_words(shortest * space.keys.max_length)}"
    console.say(f"{spends}.")
    for reason in dict.fromkeys(entry.why_full_length for entry in space.entries):
        if reason:
            own = _labels([entry for entry in space.entries if entry.why_full_length == reason])
            console.say(f"  Every run of {listing(own)} is full length: {reason}.")


def _labels(entries: Sequence[EntrySpec]) -> list[str]:
    return list(dict.fromkeys(entry.label for entry in entries))
