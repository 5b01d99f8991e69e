"""Some jobs from start to end: open their folders, take up where they stand, advance, close."""

import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress

import torch

from runner.base import console
from runner.base.errors import ConfigError, RunnerError, WriteError, first_line, refusing_exit
from runner.base.files import display_path
from runner.config.job import Job
from runner.data.batch_loader import BatchLoader
from runner.data.splits import Data
from runner.store import run_folder
from runner.store.summary import Summary
from runner.tracking.progress import Progress
from runner.tracking.recorder import Recorder
from runner.training.build_parts import Learner
from runner.training.checkpoint import files
from runner.training.checkpoint.branch import Parent
from runner.training.checks.job import check_job
from runner.training.checks.model import check_batch_norm, model_warnings, sanity_check_evaluation
from runner.training.devices import Placement, place
from runner.training.eager_engine import EagerEngine
from runner.training.engine import Engine
from runner.training.loop import advance
from runner.training.resume import find_starts, restore
from runner.training.run import Run
from runner.training.shared_prefix import group_by_prefix, shared_until
from runner.training.shared_services import Services
from runner.training.startup_message import startup_message

# Comparing a long run's schedules to their end would hold up its first update.
_STEPS_COMPARED_AT_ONCE = 20_000

# Makes an engine with a slot for each job, and its feed.
Stacker = Callable[[Sequence[Job], Data, Placement], tuple[Engine, BatchLoader]]


def train(
    jobs: Sequence[Job], services: Services, stacker: Stacker | None = None, *, quiet: bool = False
) -> list[Summary | None]:
    """Returns once each run is finished or interrupted. A failure is recorded, then raised.

    A run that a signal kept from starting has no summary.
    Several jobs must differ only in what lets a `stacker` stack them, or else share prefixes.
    `quiet` is for a sweep, which has shown the plans and their warnings already.
    """
    processes = services.processes
    with ExitStack() as held:

        def claim() -> list[Summary | None]:
            for job in jobs:
                held.enter_context(run_folder.locked(job.folder))
            earlier = [run_folder.previous_run(job) for job in jobs]
            # A sweep, whose jobs have names, has checked them all before it began.
            if jobs[0].name is None:
                services.user_code.require_unchanged(list(zip(jobs, earlier, strict=True)))
            return earlier

        with processes.sharing_errors():
            earlier = processes.on_rank_zero(claim)
        work = _Work(jobs, earlier, services, quiet)
        try:
            with processes.sharing_errors(), refusing_exit():
                work.carry_out(stacker)
        except Exception as error:
            if processes.rank == 0:
                work.fail(error)
            raise
        finally:
            work.settle()
        return work.summaries()


class _Work:
    def __init__(
        self, jobs: Sequence[Job], earlier: list[Summary | None], services: Services, quiet: bool
    ) -> None:
        self._jobs, self._earlier, self._services, self._quiet = jobs, earlier, services, quiet
        self._left = [i for i, before in enumerate(earlier) if not (before and before.finished)]
        self._runs: dict[int, Run] = {}
        self._own_wandb = not (jobs[0].folder / "wandb").exists()

    def summaries(self) -> list[Summary | None]:
        begun = {i: run.recorder.summary for i, run in self._runs.items() if run.recorder.opened}
        return [begun.get(index, before) for index, before in enumerate(self._earlier)]

    def settle(self) -> None:
        for run in self._runs.values():
            with suppress(WriteError):
                run.recorder.settle()

    def carry_out(self, stacker: Stacker | None) -> None:
        if not self._left:
            return
        services, processes = self._services, self._services.processes
        placement = place(self._jobs[0].trainer, services.gpu)
        services.data_cache.drop_stateful()
        jobs = [check_job(self._jobs[index], services) for index in self._left]
        data, earlier = services.data(jobs[0]), [self._earlier[index] for index in self._left]

        def look() -> list[tuple[int, Parent | None]]:
            for job, previous in zip(jobs, earlier, strict=True):
                if previous:
                    run_folder.previous_run(job)
            return find_starts(jobs, earlier, alike=bool(stacker))

        for index, job, (step, parent) in zip(
            self._left, jobs, processes.on_rank_zero(look), strict=True
        ):
            recorder = Recorder(
                job,
                self._earlier[index],
                writes=processes.rank == 0,
                steps=step,
                stack={"runs": len(self._jobs), "slot": index} if stacker else None,
                device=placement.name,
                threads=torch.get_num_threads(),
                planned_steps=job.updates,
                examples_per_update=job.timeline.examples_per_update,
                train_examples=job.examples,
                tokens_per_example=job.tokens,
                data_fingerprint=job.data_fingerprint,
                code=services.user_code.fingerprint(job),
                planned_examples=job.timeline.examples_seen(job.updates),
                processes=job.processes,
            )
            self._runs[index] = run = Run(job, job.schedules(), recorder, processes)
            run.slot, run.parent = index if stacker else 0, parent
            run.step = run.first_step = step
            if not self._quiet:
                _introduce(run, data, placement)

        runs = list(self._runs.values())
        with placement.configured():
            if stacker:
                # With a slot for each finished run too: the stack's width decides its rounding.
                checked = dict(zip(self._left, jobs, strict=True))
                members = [
                    checked.get(i) or check_job(j, services) for i, j in enumerate(self._jobs)
                ]
                with services.stop.obeying():
                    engine, feed = stacker(members, data, placement)
                self._inspect(jobs[0], engine, data, feed, placement)
                with services.stop.deferring():
                    for run in runs:
                        restore(run, engine, feed, services, fill_slot=True)
                    self._stack(runs, engine, feed, placement)
            else:
                feed = BatchLoader(jobs[0], placement.data(data), processes.rank, placement.device)
                self._fork(runs, data, feed, placement)
        for run in runs:
            if run.recorder.is_open:
                run.recorder.close("interrupted")

    def _stack(
        self, runs: list[Run], engine: Engine, feed: BatchLoader, placement: Placement
    ) -> None:
        while runs:
            self._advance(runs, engine, feed, placement, max(run.end for run in runs))
            self._conclude(runs, engine, feed)
            runs = [run for run in runs if run.goes_on and not self._services.stopping()]

    def _fork(self, runs: list[Run], data: Data, feed: BatchLoader, placement: Placement) -> None:
        """Runs whose updates are identical share a slot, and part ways from a checkpoint."""
        pending, services = self._alike(runs, from_origin=True), self._services
        while pending and not services.stopping():
            group = pending.pop(0)
            learner = Learner(group[0].job, data, placement, services.processes)
            engine = EagerEngine(learner)
            self._inspect(max(group, key=lambda run: run.end).job, engine, data, feed, placement)
            with services.stop.deferring():
                if group[0].recorder.is_open:
                    path = files.path_of(group[0].job.folder, group[0].step)
                    state = engine.parallel.read(path)
                    engine.load(0, state.pop("engine"))
                    feed.go_to(state)
                else:
                    for run in group:
                        restore(run, engine, feed, services, run is group[0])
                unsaved = learner.unsaved_state() if len(group) > 1 else None
                step = group[0].step
                limit = step + _STEPS_COMPARED_AT_ONCE if len(group) > 1 else None
                until = shared_until([run.schedules for run in group], step, limit)
                self._advance(group, engine, feed, placement, until)
                if unsaved and not services.stopping() and learner.unsaved_state() != unsaved:
                    # So that each goes on from where it stood, not from a checkpoint that lacks it.
                    for run in (run for run in group if run.recorder.writes):
                        files.prune(run.job.folder, range(run.first_step + 1))
                    raise RunnerError("a part keeps state that a checkpoint does not hold")
                self._conclude(group, engine, feed)
            pending[:0] = self._alike([run for run in group if run.goes_on])
            del learner, engine

    def _inspect(
        self, job: Job, engine: Engine, data: Data, feed: BatchLoader, placement: Placement
    ) -> None:
        for text in model_warnings(job, engine.model, engine.task):
            if text not in self._services.warned:
                self._services.warned.add(text)
                console.warn(text)
        check_batch_norm(job, engine, data, placement)
        sanity_check_evaluation(job, engine, feed)

    def _alike(self, runs: Sequence[Run], from_origin: bool = False) -> list[list[Run]]:
        """The groups whose next update is the same and, `from_origin`, all before it too."""
        groups = []
        for step in dict.fromkeys(run.step for run in runs):
            here = [run for run in runs if run.step == step]
            parent, record = here[0].parent, here[0].recorder.summary.parent
            origin = parent.step if parent else record["step"] if record else 0
            first = origin if from_origin else step
            groups += group_by_prefix(here, lambda run: run.schedules, first, step + 1)
        return groups

    def _advance(
        self,
        runs: Sequence[Run],
        engine: Engine,
        feed: BatchLoader,
        placement: Placement,
        until: int,
    ) -> None:
        first, clock, services = runs[0].step, time.monotonic(), self._services
        # A callback may send a signal to end the run at its own step.
        stopping = services.stopping if runs[0].job.callbacks else services.stopping_soon()
        with closing(Progress(feed.timeline, first, until, self._quiet)) as progress:
            advance(runs, engine, feed, until, progress.show, stopping)
        seconds, seen = time.monotonic() - clock, feed.timeline.examples_seen
        for run in runs:
            run.recorder.note_pace(seen(run.step) - seen(first), seconds)
            run.recorder.summary.peak_memory_bytes = placement.peak_memory()
            run.note_position()
            run.save(engine, feed)

    def _conclude(self, runs: Sequence[Run], engine: Engine, feed: BatchLoader) -> None:
        """Test and close those that have ended."""
        ended = [run for run in runs if run.step == run.end and not run.divergence]
        # Runs that share a slot may go back to different weights.
        apart = runs[0].job.trainer.select == "best" and len({r.slot for r in ended}) < len(ended)
        for group in [[run] for run in ended] if apart else [ended]:
            self._complete(group, engine, feed)
        for run in runs:
            if run.divergence:
                run.recorder.close("diverged", run.divergence)

    def _complete(self, runs: Sequence[Run], engine: Engine, feed: BatchLoader) -> None:
        for run in runs:
            run.select(engine)
        if runs and feed.data.test:
            totals = engine.evaluate(feed.held_out(feed.data.test))
            for run in runs:
                run.add_test(totals[run.slot])
                run.note_position()
        for run in (run for run in runs if not run.divergence):
            weights = engine.parallel.plain(engine.weights(run.slot))
            if run.recorder.writes:
                files.write_tensors(run.job.folder / run_folder.MODEL, weights)
            run.prune()
            run.recorder.close("completed")

    def fail(self, error: Exception) -> None:
        """Leave a run that this command never touched as it was, and nothing after a bad config."""
        # A sweep lists its runs, so each must say why it failed.
        bad_config = isinstance(error, ConfigError) and self._jobs[0].name is None
        for index in self._left:
            job, run, fresh = self._jobs[index], self._runs.get(index), not self._earlier[index]
            with suppress(WriteError):
                if run and run.recorder.is_open:
                    run.step = run.recorder.last_step
                    run.note_position()
                    run.recorder.close("failed", _in_a_line(error))
                    run.recorder.settle()
                elif fresh and not (bad_config or self._jobs[1:] or (run and run.recorder.opened)):
                    recorder = Recorder(job, None)
                    recorder.open(self._services.wandb)
                    recorder.close("failed", _in_a_line(error))
                    recorder.settle()
            if bad_config and fresh and not (run and run.recorder.last_step):
                run_folder.discard(job.folder, self._own_wandb)


def _introduce(run: Run, data: Data, placement: Placement) -> None:
    run.announces = True
    console.say(startup_message(run.job, run.schedules, data, placement))
    warnings = [notice.text for notice in run.job.notices]
    if run.parent:
        console.say(f"Branching from {display_path(run.parent.folder)} after step {run.step:,}.")
        warnings += run.parent.warnings
    for warning in warnings:
        console.warn(warning)


def _in_a_line(error: Exception) -> str:
    if isinstance(error, RunnerError):
        return first_line(error)
    return traceback.format_exception_only(error)[0].strip()
