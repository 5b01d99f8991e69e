"""Progress: bars in a terminal, occasional plain lines anywhere else."""

import sys
import time
from multiprocessing import parent_process
from typing import Any

from tqdm import tqdm

from runner.base import console
from runner.base.metrics import describe
from runner.schedules.timeline import Timeline
from runner.store.history import Row

_SECONDS_BETWEEN_LINES = 30
_FORMAT = "{desc} {percentage:3.0f}%|{bar:10}| {n_fmt}/{total_fmt}TIMES{postfix}"

# Its thread, which only bars without `miniters` need, would make a fork unsafe.
_Bar: Any = type("Bar", (tqdm,), {"monitor_interval": 0})


def bar(name: str, total: int, done: int = 0, timed: bool = True) -> "tqdm[Any]":
    """A bar that shows only in a terminal, and goes when it is closed."""
    return _Bar(  # type: ignore[no-any-return]
        desc=name,
        total=total,
        initial=done,
        leave=False,
        disable=console.muted or bool(parent_process()) or not sys.stderr.isatty(),
        dynamic_ncols=True,
        bar_format=_FORMAT.replace("TIMES", " [{elapsed}<{remaining}]" if timed else ""),
        miniters=1,
    )


class Progress:
    def __init__(self, timeline: Timeline, start: int, end: int, quiet: bool) -> None:
        """`quiet` is for a sweep, where a line for each tenth of each run would drown the rest."""
        self._timeline, self._end, self._quiet = timeline, end, quiet
        self._run = bar("run", end, start)
        self._epoch: tqdm[Any] | None = None
        self._validation: Row = {}
        self._shown, self._has_bar = time.monotonic(), sys.stderr.isatty()

    def show(self, row: Row) -> None:
        step, clock = row["step"], time.monotonic()
        if "val/loss" in row:
            self._validation = row
        if self._run.disable:
            tenth = step * 10 // self._end > (step - 1) * 10 // self._end and not self._quiet
            # In a terminal, a worker's parent has a bar.
            overdue = clock - self._shown > _SECONDS_BETWEEN_LINES and not self._has_bar
            if tenth or overdue:
                self._shown = clock
                place = f"step {step:,}/{self._end:,}  epoch {row['epoch']}"
                console.say(f"{place}  {self._training(row, 'train/')}  {self._held_out()}".strip())
            return
        # Redrawing costs more than a small model's update.
        if self._epoch is not None and clock - self._shown < 0.1:
            return
        self._shown, per_epoch = clock, self._timeline.steps_per_epoch
        before = (row["epoch"] - 1) * per_epoch
        if self._epoch is None:
            self._epoch = bar("epoch", per_epoch)
        if self._epoch.desc != (name := f"epoch {row['epoch']}"):
            self._epoch.set_description_str(name, refresh=False)
            self._epoch.reset(min(per_epoch, self._end - before))
        for shown, done, text in (
            (self._run, step, self._held_out()),
            (self._epoch, step - before, self._training(row, "")),
        ):
            shown.n = done
            shown.set_postfix_str(text)

    def close(self) -> None:
        if self._epoch is not None:
            self._epoch.close()
        self._run.close()

    def _training(self, row: Row, prefix: str) -> str:
        metrics = describe(row, "train/loss", "train/acc").replace("train/", prefix)
        return metrics if row["lr"] is None else f"lr {row['lr']:.3g}  {metrics}"

    def _held_out(self) -> str:
        return describe(self._validation, "val/loss", "val/acc")
