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

    A run that diverges drops out, and the others go on. Runs whose updates are identical
    may share a slot.
    """
    runs = [run for run in runs if run.goes_on]
    if not runs or should_stop():
        return
    steps = range(runs[0].step + 1, until + 1)
    with closing(feed.updates(steps)) as updates:
        for step, batches in zip(steps, updates, strict=True):
            settings = {run.slot: run.settings_for(step) for run in runs}
            engine.update(batches, step, feed.timeline.epoch(step), settings)

            # On a GPU, run ahead of the results until something needs them.
            ahead = step < until and step - runs[0].step < engine.lag
            if ahead and not any(run.pauses_after(step) for run in runs) and not should_stop():
                continue
            *earlier, outcomes = engine.fetch()
            for run in runs:
                run.catch_up([each[run.slot] for each in earlier])
            runs = [run for run in runs if run.goes_on]
            for run in runs:
                run.begin_row(outcomes[run.slot])

            sound = [run for run in runs if not run.divergence]
            if feed.timeline.ends_epoch(step):
                logged = {slot: engine.end_epoch(slot) for slot in {run.slot for run in sound}}
                for run in sound:
                    run.add(logged[run.slot])
            due = [run for run in sound if run.evaluates_after(step)]
            if due and feed.data.val:
                held_out = partial(feed.held_out, feed.data.val, capped=True)
                totals = engine.evaluate(held_out, sorted({run.slot for run in due}))
                for run in due:
                    run.add_validation(totals[run.slot])

            for run in runs:
                run.end_row()
            # All or none, so that runs that train together can continue together.
            if any(run.checkpoint_due() for run in runs):
                for run in runs:
                    run.save(engine)
            if runs:
                show(runs[0].row)
            runs = [run for run in runs if run.goes_on]
            if not runs or should_stop():
                return
