"""The training loop. There is no other."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from runner.records.history import Row
from runner.training.engine import Engine
from runner.training.feed import Feed
from runner.training.run import Run


def advance(
    runs: Sequence[Run],
    engine: Engine,
    feed: Feed,
    until: int,
    show: Callable[[Row], None],
    should_stop: Callable[[], bool],
) -> None:
    """Take runs that stand at one step and share their batches to step `until`.

    A run that diverges or reaches its own end drops out, and the others go on.
    """
    runs = [run for run in runs if run.goes_on]
    if not runs or should_stop():
        return
    steps = range(runs[0].step + 1, until + 1)
    with closing(feed.updates(steps)) as updates:
        for step, batches in zip(steps, updates, strict=True):
            rates = {run.slot: run.next_rate() for run in runs}
            outcomes = engine.update(batches, step, feed.timeline.epoch(step), rates)
            for run in runs:
                run.begin_row(rates[run.slot], outcomes[run.slot])
                if feed.timeline.ends_epoch(step) and not run.divergence:
                    run.add(engine.end_epoch(run.slot))

            due = [run for run in runs if run.evaluation_due]
            if due and feed.data.val:
                held_out = partial(feed.held_out, feed.data.val)
                totals = engine.evaluate(held_out, [run.slot for run in due])
                for run in due:
                    run.add_validation(totals[run.slot])

            for run in runs:
                run.end_row()
                run.save_if_due(engine)
            show(runs[0].row)

            runs = [run for run in runs if run.goes_on]
            if not runs or should_stop():
                return
