"""The training loop: when to evaluate, log and save. There is no other. update.py has the rest."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

from runner.data.batch_loader import BatchLoader
from runner.store.history import Row
from runner.training.engine import Engine, Step
from runner.training.run import Run


def advance(
    runs: Sequence[Run],
    engine: Engine,
    feed: BatchLoader,
    until: int,
    show: Callable[[Row], None],
    should_stop: Callable[[], bool],
) -> None:
    """Take runs that stand at one step and share their batches to step `until`.

    A run that diverges drops out, and the others go on. When one stops early, all pause, so that
    it can be concluded. Runs whose updates are identical may share a slot.
    """

    def block(updates: Iterator[list[Any]]) -> Iterator[Step]:
        """The updates up to where something needs their results, so that a GPU can run ahead."""
        first = runs[0].step + 1
        last = min(until, first + engine.longest_block - 1)
        for step in range(first, last + 1):
            rates = {run.slot: run.rates_for(step) for run in runs}
            yield Step(step, feed.timeline.epoch(step), next(updates), rates)
            if step == last or any(run.pauses_after(step) for run in runs) or should_stop():
                return

    with closing(feed.updates(range(runs[0].step + 1, until + 1))) as updates:
        while runs and runs[0].step < min(until, *(run.end for run in runs)) and not should_stop():
            # Update.
            outcomes = engine.advance(block(updates))
            for run in runs:
                run.take(outcomes[run.slot])

            # Evaluate.
            sound = [run for run in runs if not run.divergence]
            if sound and feed.timeline.ends_epoch(sound[0].step):
                logged = engine.end_epoch(sound[0].row)
                for run in sound:
                    run.add(logged)
            if feed.data.val and (due := [run for run in sound if run.evaluates_after(run.step)]):
                totals = engine.evaluate(feed.held_out(feed.data.val, capped=True))
                for run in due:
                    run.add_validation(totals[run.slot])

            # Log.
            for run in runs:
                run.end_row()
                run.watch(engine)
            show(runs[0].row)

            # Save: all or none, so that runs that train together can continue together.
            if any(run.checkpoint_due() for run in runs):
                for run in runs:
                    run.save(engine, feed)
            runs = [run for run in runs if not run.divergence]
