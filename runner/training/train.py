"""One job from start to end: open its folder, take up where it stands, advance, close."""

import traceback
from contextlib import closing, suppress
from functools import partial

from runner import console
from runner.config.job import Job
from runner.errors import ConfigError, RunnerError, WriteError
from runner.files import shown, writing_to
from runner.records import folder as run_folder
from runner.records.history import copy_history
from runner.records.progress import Progress
from runner.records.recorder import Recorder
from runner.records.summary import Summary
from runner.training import checkpoints
from runner.training.assembly import assemble
from runner.training.branch import find_parent
from runner.training.devices import map_tensors
from runner.training.eager import EagerEngine, Learner
from runner.training.engine import Engine
from runner.training.feed import Feed
from runner.training.loop import advance
from runner.training.plan import Plan, Services, plan_run
from runner.training.processes import Processes
from runner.training.run import Run


def train(job: Job, services: Services, brief: bool = False) -> Summary:
    """Returns once the run is finished or interrupted. A failure is recorded, then raised.

    `brief` is for a sweep, which has shown the plan and its warnings already.
    """
    with run_folder.locked(job.folder):
        previous = run_folder.previous_run(job)
        if previous and previous.finished:
            return previous
        own_wandb = not (job.folder / "wandb").exists()
        recorder = None
        try:
            run, engine, feed = _prepare(job, previous, services, brief)
            recorder = run.recorder
            with services.stop.deferring():
                recorder.open(services.wandb)
                _carry_out(run, engine, feed, services, brief)
            return recorder.summary
        except Exception as error:
            bad_config = isinstance(error, ConfigError) and not brief
            if not (recorder or previous or bad_config):
                recorder = Recorder(job, None)
                with suppress(WriteError):
                    recorder.open(services.wandb)
            if recorder:
                with suppress(WriteError):
                    recorder.close("failed", _in_a_line(error))
            if bad_config and not previous and not (recorder and recorder.summary.steps):
                run_folder.discard(job.folder, own_wandb)
            raise


def _prepare(
    job: Job, previous: Summary | None, services: Services, brief: bool
) -> tuple[Run, Engine, Feed]:
    plan, settings, processes = plan_run(job, services), job.settings, Processes()
    if previous:
        run_folder.previous_run(job, plan.timeline.examples)
    state = checkpoints.latest(job.folder) if previous else None
    parent = find_parent(plan) if settings.branch_from and not state else None
    if not brief:
        console.say(plan.describe())
        for warning in plan.warnings + (parent.warnings if parent else []):
            console.warn(warning)

    parts = assemble(settings, plan.data, plan.placement)
    checkpoints.pack(parts.callbacks.state_dict(), "callbacks")
    engine = EagerEngine([Learner(parts, settings, plan.placement, processes)])
    start = state["step"] if state else parent.step if parent else 0
    run = Run(plan, _recorder(plan, previous, start), slot=0)
    if state:
        run.load(engine, state, own=True)
        console.say(f"Continuing {shown(job.folder)} after step {start:,}.")
    elif parent:
        run.load(engine, parent.state(), own=False)
        run.recorder.summary.parent = parent.record()
        with writing_to(job.folder):
            # First, so that a kill cannot leave a history in a folder that is not a run's.
            run_folder.write_config(job.folder, settings.config)
            run.recorder.save()
            copy_history(parent.folder, job.folder, start)
        if not brief:
            console.say(f"Branching from {shown(parent.folder)} after step {start:,}.")
    return run, engine, Feed(plan.data, plan.timeline, settings.trainer, settings.seed, processes)


def _recorder(plan: Plan, previous: Summary | None, step: int) -> Recorder:
    return Recorder(
        plan.job,
        previous,
        steps=step,
        metrics={},
        examples_seen=0,
        planned_steps=plan.schedule.end,
        examples_per_update=plan.timeline.examples_per_update,
        train_examples=plan.timeline.examples,
        planned_examples=plan.timeline.examples_seen(plan.schedule.end),
        device=plan.placement.name,
    )


def _carry_out(run: Run, engine: Engine, feed: Feed, services: Services, brief: bool) -> None:
    end, folder = run.plan.schedule.end, run.plan.job.folder
    # A branch's first checkpoint frees it from its parent.
    run.save(engine)
    with closing(Progress(feed.timeline, run.step, end, brief)) as progress:
        advance([run], engine, feed, end, progress.show, lambda: services.stop.requested)
    if not run.divergence:
        run.save(engine)
    if run.goes_on:
        run.recorder.close("interrupted")
        return
    if feed.data.test and not run.divergence:
        totals = engine.evaluate(partial(feed.held_out, feed.data.test), [run.slot])
        run.add_test(totals[run.slot])
    if run.divergence:
        run.recorder.close("diverged", run.divergence)
        return
    weights = map_tensors(lambda tensor: tensor.to("cpu"), engine.weights(run.slot))
    checkpoints.write_tensors(folder / run_folder.MODEL, weights)
    run.prune()
    run.recorder.close("completed")


def _in_a_line(error: Exception) -> str:
    if isinstance(error, RunnerError):
        return str(error).partition("\n")[0]
    return traceback.format_exception_only(error)[0].strip()
