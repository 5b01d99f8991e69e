"""The one training loop: when to update, evaluate, log and save. update.py makes an update."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

from runner.data.batch_loader import BatchLoader
from runner.store.history import Row
from runner.training.engine import Engine, Step
from runner.training.run import Run, leaves_after


def advance(
    runs: Sequence[Run],
    engine: Engine,
    loader: BatchLoader,
    until: int,
    show: Callable[[Row], None],
    should_stop: Callable[[], bool],
) -> None:
    """Train runs that are at the same step and share their batches, up to step `until`.

    A run that diverges drops out, and the others go on. This returns when a run leaves, so that the
    caller can test and close it, and shrink its stack. Runs whose updates are identical may share a
    slot.
    """

    def block(updates: Iterator[list[Any]]) -> Iterator[Step]:
        """Yield updates until something needs their results. A GPU can queue all of them."""
        first = runs[0].step + 1
        last = min(until, first + engine.max_block_size - 1)
        for step in range(first, last + 1):
            rates = {run.slot: run.rates_for(step) for run in runs}
            yield Step(step, loader.timeline.epoch(step), next(updates), rates)
            if step == last or any(run.needs_results_after(step) for run in runs) or should_stop():
                return

    with closing(loader.updates(range(runs[0].step + 1, until + 1))) as updates:
        while runs and runs[0].step < min(until, *(run.end for run in runs)) and not should_stop():
            # Update.
            outcomes = engine.advance(block(updates))
            for run in runs:
                run.record(outcomes[run.slot])

            # Evaluate.
            alive = [run for run in runs if not run.divergence]
            if alive and loader.timeline.ends_epoch(alive[0].step):
                logged = engine.end_epoch(alive[0].row)
                for run in alive:
                    run.add(logged)
            if loader.data.val and (due := [run for run in alive if run.validates_after(run.step)]):
                with closing(loader.held_out(loader.data.val, capped=True)) as batches:
                    totals = engine.evaluate(batches, [run.slot for run in due])
                for run in due:
                    run.add_validation(totals[run.slot])

            # Log.
            for run in runs:
                run.end_row()
                run.track_best(engine)
            show(runs[0].row)

            # Save: all or none, so that runs that train together can continue together.
            if any(run.checkpoint_due() for run in runs):
                for run in runs:
                    run.save(engine, loader)
            until = min([until, *(leaves_after(r.job, r.step) for r in runs if r.divergence)])
            runs = [run for run in runs if not run.divergence]
