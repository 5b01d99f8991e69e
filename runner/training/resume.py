"""Where a run starts: at its own checkpoint, at its parent's, or at step 0."""

from collections.abc import Sequence

from runner.base import console
from runner.base.files import display_path, writing_to
from runner.config.job import Job
from runner.data.batch_loader import BatchLoader
from runner.store.history import copy_history
from runner.store.run_folder import previous_run, write_config
from runner.store.summary import Summary
from runner.training.checkpoint import files
from runner.training.checkpoint.branch import Parent, find_parent
from runner.training.engine import Engine
from runner.training.run import Run
from runner.training.shared_services import Services


def find_starts(
    jobs: Sequence[Job], earlier: Sequence[Summary | None], same_step: bool
) -> list[tuple[int, Parent | None]]:
    """Each job's starting step, and its parent if it branches. A stack needs the `same_step`."""
    # Read again: now that the jobs know their data, this refuses a run of other data.
    usable = [
        files.usable_steps(job.folder) if previous and previous_run(job) else iter(())
        for job, previous in zip(jobs, earlier, strict=True)
    ]
    if same_step:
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
    run: Run, engine: Engine, loader: BatchLoader, services: Services, fill_slot: bool
) -> None:
    """Load the checkpoint and open the run's records. Nothing is written until all has loaded.

    `fill_slot` is false if another run has already loaded the same weights into the slot.
    """
    folder, parent = run.job.folder, run.parent
    if run.first_step:
        path = parent.checkpoint if parent else files.path_of(folder, run.first_step)
        state = engine.strategy.read(path)
        if fill_slot:
            engine.load(run.slot, state["engine"])
        run.load(state)
        loader.go_to(state)
        run.saved_step = 0 if parent else run.first_step
    run.update_summary()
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
    # With a checkpoint of its own, a branch no longer needs its parent's folder.
    run.save(engine, loader)
