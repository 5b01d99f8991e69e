"""Some jobs from start to end: open their folders, take up where they stand, advance, close."""

import time
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

from runner import console
from runner.config.job import Job
from runner.errors import ConfigError, RunnerError, WriteError
from runner.files import shown
from runner.records import folder as run_folder
from runner.records.progress import Progress
from runner.records.recorder import Recorder
from runner.records.summary import Summary
from runner.training import checkpoints
from runner.training.assembly import assemble
from runner.training.devices import map_tensors
from runner.training.eager import EagerEngine, Learner
from runner.training.engine import Engine
from runner.training.feed import Feed
from runner.training.loop import advance
from runner.training.plan import Plan, Services, plan_run
from runner.training.prefixes import alike_through, shared_until
from runner.training.run import Run
from runner.training.start import Start, find_starts, take_up


def train(
    jobs: Sequence[Job], services: Services, *, stacked: bool = False, brief: bool = False
) -> list[Summary | None]:
    """Returns once each run is finished or interrupted. A failure is recorded, then raised.

    A run that a signal kept from starting has no summary.
    Several jobs must differ only in what lets them be `stacked`, or else share prefixes.
    `brief` is for a sweep, which has shown the plans and their warnings already.
    """
    processes = services.processes
    with ExitStack() as held:

        def claim() -> list[Summary | None]:
            for job in jobs:
                held.enter_context(run_folder.locked(job.folder))
            return [run_folder.previous_run(job) for job in jobs]

        with processes.together():
            earlier = processes.lead(claim)
        work = _Work(jobs, earlier, services, brief)
        try:
            with processes.together():
                work.carry_out(stacked)
        except Exception as error:
            if processes.rank == 0:
                work.fail(error)
            raise
        return work.summaries()


class _Work:
    def __init__(
        self, jobs: Sequence[Job], earlier: list[Summary | None], services: Services, brief: bool
    ) -> None:
        self._jobs, self._earlier, self._services, self._brief = jobs, earlier, services, brief
        self._left = [i for i, before in enumerate(earlier) if not (before and before.finished)]
        self._runs: dict[int, Run] = {}
        self._starts: dict[Run, Start] = {}
        self._own_wandb = not (jobs[0].folder / "wandb").exists()

    def summaries(self) -> list[Summary | None]:
        begun = {i: run.recorder.summary for i, run in self._runs.items() if run.recorder.opened}
        return [begun.get(index, before) for index, before in enumerate(self._earlier)]

    def carry_out(self, stacked: bool) -> None:
        if not self._left:
            return
        services = self._services
        plans = [plan_run(self._jobs[index], services) for index in self._left]
        earlier = [self._earlier[index] for index in self._left]

        def look() -> list[Start]:
            for plan, previous in zip(plans, earlier, strict=True):
                if previous:
                    run_folder.previous_run(plan.job, plan.timeline.examples)
            return find_starts(plans, earlier, alike=stacked)

        for index, plan, start in zip(
            self._left, plans, services.processes.lead(look), strict=True
        ):
            stack = {"runs": len(self._jobs), "slot": index} if stacked else None
            recorder = Recorder(
                plan.job,
                self._earlier[index],
                writes=services.processes.rank == 0,
                **plan.facts(),
                steps=start.step,
                stack=stack,
            )
            self._runs[index] = run = Run(plan, recorder, services.processes, self._brief)
            self._starts[run], run.slot, run.step = start, index if stacked else 0, start.step
            if not self._brief:
                _introduce(plan, start)

        runs = list(self._runs.values())
        with plans[0].placement.configured():
            feed = Feed(plans[0], services.processes)
            (self._stack if stacked else self._fork)(runs, feed)
        for run in runs:
            if run.recorder.is_open:
                run.recorder.close("interrupted")

    def _stack(self, runs: list[Run], feed: Feed) -> None:
        from runner.training.stacked import StackedEngine

        # With a slot for each finished run too: the stack's width decides its rounding.
        plan = runs[0].plan
        engine = StackedEngine([job.settings for job in self._jobs], plan.data, plan.placement)
        with self._services.stop.deferring():
            for run in runs:
                take_up(run, self._starts[run], engine, self._services, fill_slot=True)
            self._advance(runs, engine, feed, runs[0].end)

    def _fork(self, runs: list[Run], feed: Feed) -> None:
        """Runs whose updates are identical share a slot, and part ways from a checkpoint."""
        pending = self._alike(runs)
        while pending and not self._services.stopping():
            group = pending.pop(0)
            plan, services = group[0].plan, self._services
            parts = assemble(plan.job.settings, plan.data, plan.placement)
            checkpoints.pack(parts.callbacks.state_dict(), "callbacks")
            engine = EagerEngine(
                [Learner(parts, plan.job.settings, plan.placement, services.processes)]
            )
            with services.stop.deferring():
                if group[0].recorder.is_open:
                    path = checkpoints.path_of(plan.job.folder, group[0].step)
                    engine.load(
                        0, services.processes.lead(partial(checkpoints.read, path))["engine"]
                    )
                else:
                    for run in group:
                        take_up(run, self._starts[run], engine, services, run is group[0])
                unsaved = parts.unsaved_state() if len(group) > 1 else None
                until = shared_until([run.plan.schedules for run in group], group[0].step)
                self._advance(group, engine, feed, until)
            forks = self._alike([run for run in group if run.goes_on])
            if forks and not self._services.stopping() and parts.unsaved_state() != unsaved:
                # So that each goes on from where it stood, not from a checkpoint that lacks it.
                for run in (run for fork in forks for run in fork if run.recorder.writes):
                    checkpoints.prune(run.plan.job.folder, range(self._starts[run].step + 1))
                raise RunnerError("a part keeps state that a checkpoint does not hold")
            pending[:0] = forks
            del parts, engine

    def _alike(self, runs: Sequence[Run]) -> list[list[Run]]:
        groups = []
        for step in dict.fromkeys(run.step for run in runs):
            here = [run for run in runs if run.step == step]
            start, record = self._starts[here[0]], here[0].recorder.summary.parent
            origin = start.parent.step if start.parent else record["step"] if record else 0
            groups += alike_through(here, lambda run: run.plan.schedules, origin, step + 1)
        return groups

    def _advance(self, runs: Sequence[Run], engine: Engine, feed: Feed, until: int) -> None:
        """Take runs to `until`, and close those that end there."""
        first, clock = runs[0].step, time.monotonic()
        with closing(Progress(feed.timeline, first, until, self._brief)) as progress:
            advance(runs, engine, feed, until, progress.show, self._services.stopping)
        seconds, seen = time.monotonic() - clock, feed.timeline.examples_seen
        for run in runs:
            run.recorder.note_pace(seen(run.step) - seen(first), seconds)
            run.recorder.summary.peak_memory_bytes = run.plan.placement.peak_memory()
            run.note_position()
            run.save(engine)
        ended = [run for run in runs if run.step == run.end and not run.divergence]
        if ended and feed.data.test:
            held_out = partial(feed.held_out, feed.data.test)
            totals = engine.evaluate(held_out, sorted({run.slot for run in ended}))
            for run in ended:
                run.add_test(totals[run.slot])
                run.note_position()
        for run in runs:
            if run.divergence:
                run.recorder.close("diverged", run.divergence)
            elif not run.goes_on:
                if run.recorder.writes:
                    weights = map_tensors(lambda t: t.to("cpu"), engine.weights(run.slot))
                    checkpoints.write_tensors(run.plan.job.folder / run_folder.MODEL, weights)
                run.prune()
                run.recorder.close("completed")

    def fail(self, error: Exception) -> None:
        """Leave a run that this command never touched as it was, and nothing after a bad config."""
        bad_config = isinstance(error, ConfigError) and not self._brief
        for index in self._left:
            job, run, fresh = self._jobs[index], self._runs.get(index), not self._earlier[index]
            with suppress(WriteError):
                if run and run.recorder.is_open:
                    run.step = run.recorder.last_step
                    run.note_position()
                    run.recorder.close("failed", _in_a_line(error))
                elif (
                    fresh
                    and not bad_config
                    and len(self._jobs) == 1
                    and not (run and run.recorder.opened)
                ):
                    recorder = Recorder(job, None)
                    recorder.open(self._services.wandb)
                    recorder.close("failed", _in_a_line(error))
            if bad_config and fresh and not (run and run.recorder.last_step):
                run_folder.discard(job.folder, self._own_wandb)


def _introduce(plan: Plan, start: Start) -> None:
    console.say(plan.describe())
    if start.parent:
        console.say(f"Branching from {shown(start.parent.folder)} after step {start.step:,}.")
    for warning in plan.warnings + (start.parent.warnings if start.parent else []):
        console.warn(warning)


def _in_a_line(error: Exception) -> str:
    if isinstance(error, RunnerError):
        return str(error).partition("\n")[0]
    return traceback.format_exception_only(error)[0].strip()
