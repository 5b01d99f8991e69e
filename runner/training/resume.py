"""Where a run starts: at its own checkpoint, at its parent's, or from nothing."""

from collections.abc import Sequence

from runner.base import console
from runner.base.files import display_path, writing_to
from runner.config.job import Job
from runner.data.batch_loader import BatchLoader
from runner.store.history import copy_history
from runner.store.run_folder import write_config
from runner.store.summary import Summary
from runner.training.checkpoint import files
from runner.training.checkpoint.branch import Parent, find_parent
from runner.training.engine import Engine
from runner.training.run import Run
from runner.training.shared_services import Services


def find_starts(
    jobs: Sequence[Job], earlier: Sequence[Summary | None], alike: bool
) -> list[tuple[int, Parent | None]]:
    """Each job's step, and its parent if it starts there. A stack needs the steps `alike`."""
    usable = [
        files.usable_steps(job.folder) if previous else iter(())
        for job, previous in zip(jobs, earlier, strict=True)
    ]
    if alike:
        saved = [set(found) for found in usable]
        steps = [max(set.intersection(*saved), default=0)] * len(jobs)
        if (newest := max(set.union(*saved), default=0)) > steps[0]:
            behind = next(job for job, own in zip(jobs, saved, strict=True) if newest not in own)
            console.warn(
                f"{display_path(behind.folder)} has no checkpoint of step {newest:,}, so its stack "
                f"goes back to step {steps[0]:,}."
            )
    else:
        steps = [next(found, 0) for found in usable]
    starts = []
    for job, step in zip(jobs, steps, strict=True):
        parent = find_parent(job) if job.branch_from and not step else None
        starts.append((parent.step if parent else step, parent))
    return starts


def restore(
    run: Run, engine: Engine, feed: BatchLoader, services: Services, fill_slot: bool
) -> None:
    """Load a state, copy the history and open the records. Nothing is written before all loads."""
    folder, parent = run.job.folder, run.parent
    if run.first_step:
        path = parent.checkpoint if parent else files.path_of(folder, run.first_step)
        state = engine.parallel.read(path)
        if fill_slot:
            engine.load(run.slot, state["engine"])
        run.load(state)
        feed.go_to(state)
        run.saved_step = 0 if parent else run.first_step
    run.note_position()
    if parent and run.recorder.writes:
        run.recorder.summary.parent = parent.record()
        with writing_to(folder):
            # First, so that a kill cannot leave a history in a folder that is not a run's.
            write_config(folder, run.job.config)
            run.recorder.save()
            copy_history(parent.folder, folder, run.first_step)
    elif run.first_step and not parent:
        console.say(f"Continuing {display_path(folder)} after step {run.first_step:,}.")
    run.recorder.open(services.wandb)
    # A branch's first checkpoint frees it from its parent.
    run.save(engine, feed)
