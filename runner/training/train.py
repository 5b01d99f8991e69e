"""Training jobs from start to end: lock their folders, resume, run the loop, test and close."""

import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from math import inf

import torch

from runner.base import console
from runner.base.errors import ConfigError, RunnerError, WriteError, first_line, refusing_exit
from runner.base.files import display_path
from runner.base.mutation_check import code_of
from runner.config.job import Job
from runner.data.batch_loader import BatchLoader
from runner.data.splits import Data
from runner.store import run_folder
from runner.store.summary import Summary
from runner.tracking.progress import Progress
from runner.tracking.recorder import Recorder
from runner.training.build_parts import Learner
from runner.training.captured_values import changes_undone
from runner.training.checkpoint import files
from runner.training.checks.job import check_job, data_warnings
from runner.training.checks.model import check_batch_norm, model_warnings, sanity_check_evaluation
from runner.training.devices import Placement, place
from runner.training.eager_engine import EagerEngine
from runner.training.engine import Engine, Stack
from runner.training.export_model import export_model
from runner.training.loop import advance
from runner.training.resume import find_starts, restore
from runner.training.run import Run, leaves_after
from runner.training.shared_prefix import group_by_prefix, shared_until
from runner.training.shared_services import Services
from runner.training.startup_message import startup_message

# Comparing a long run's schedules to their end would hold up its first update.
_STEPS_COMPARED_AT_ONCE = 20_000

# Makes an engine with a slot for each job, and its loader.
Stacker = Callable[[Sequence[Job], Data, Placement], tuple[Stack, BatchLoader]]


def train(
    jobs: Sequence[Job], services: Services, stacker: Stacker | None = None, *, quiet: bool = False
) -> list[Summary | None]:
    """Train until each run has finished or is interrupted, and return their summaries.

    A failure is recorded, then raised. A run that a signal kept from starting has no summary.
    Several jobs train as one stack if there is a `stacker`, and otherwise share their first
    updates. A sweep passes `quiet`, since it has printed the plans and their warnings already.
    """
    processes = services.processes
    with ExitStack() as locks:

        def lock_folders() -> list[Summary | None]:
            for job in jobs:
                locks.enter_context(run_folder.locked(job.folder))
            earlier = [run_folder.previous_run(job) for job in jobs]
            # A sweep, whose jobs have names, has checked them all before it began.
            if jobs[0].name is None:
                services.user_code.require_unchanged(list(zip(jobs, earlier, strict=True)))
            return earlier

        with processes.sharing_errors():
            earlier = processes.on_rank_zero(lock_folders)
        trainer = _Trainer(jobs, earlier, services, quiet)
        try:
            with processes.sharing_errors(), refusing_exit():
                trainer.run(stacker)
        except Exception as error:
            if processes.rank == 0:
                trainer.record_failure(error)
            raise
        finally:
            trainer.flush_wandb()
        return trainer.summaries()


class _Trainer:
    # Set by `run`, where an error in making them is recorded.
    _placement: Placement
    _data: Data

    def __init__(
        self, jobs: Sequence[Job], earlier: list[Summary | None], services: Services, quiet: bool
    ) -> None:
        self._jobs, self._earlier, self._services, self._quiet = jobs, earlier, services, quiet
        self._unfinished = [
            i for i, before in enumerate(earlier) if not (before and before.finished)
        ]
        self._runs: dict[int, Run] = {}
        self._own_wandb = not (jobs[0].folder / "wandb").exists()

    def summaries(self) -> list[Summary | None]:
        begun = {i: run.recorder.summary for i, run in self._runs.items() if run.recorder.opened}
        return [begun.get(index, before) for index, before in enumerate(self._earlier)]

    def flush_wandb(self) -> None:
        for run in self._runs.values():
            with suppress(WriteError):
                run.recorder.settle()

    def run(self, stacker: Stacker | None) -> None:
        if not self._unfinished:
            return
        self._placement = place(self._jobs[0].trainer, self._services.gpu)
        self._services.data_cache.drop_stateful()
        jobs = [check_job(self._jobs[index], self._services) for index in self._unfinished]
        self._data = self._services.data(jobs[0])
        self._make_runs(jobs, stacked=bool(stacker))
        with self._placement.configured():
            if stacker:
                self._train_stack(stacker)
            else:
                self._train_sharing_prefixes()
        for run in self._runs.values():
            if run.recorder.is_open:
                run.recorder.close("interrupted")

    def _make_runs(self, jobs: list[Job], stacked: bool) -> None:
        """A run for each unfinished job, at the step that it goes on from."""
        processes = self._services.processes
        earlier = [self._earlier[index] for index in self._unfinished]
        starts = processes.on_rank_zero(lambda: find_starts(jobs, earlier, same_step=stacked))
        for index, job, (step, parent) in zip(self._unfinished, jobs, starts, strict=True):
            recorder = Recorder(
                job,
                self._earlier[index],
                writes=processes.rank == 0,
                steps=step,
                stack={"runs": len(self._jobs), "slot": index} if stacked else None,
                device=self._placement.name,
                threads=torch.get_num_threads(),
                planned_steps=job.updates,
                examples_per_update=job.timeline.examples_per_update,
                train_examples=job.examples,
                tokens_per_example=job.tokens,
                data_fingerprint=job.data_fingerprint,
                code=self._services.user_code.fingerprint(job),
                warnings=data_warnings(job, self._data),
                planned_examples=job.timeline.examples_seen(job.updates),
                processes=job.processes,
            )
            self._runs[index] = run = Run(job, job.schedules(), recorder, processes)
            run.slot, run.parent = index if stacked else 0, parent
            run.step = run.first_step = step
            if not self._quiet:
                _print_startup(run, self._data, self._placement)

    def _train_stack(self, stacker: Stacker) -> None:
        runs, services = list(self._runs.values()), self._services
        # Finished runs keep their slots at first, since the width of a stack affects its rounding.
        members = [
            self._runs[index].job if index in self._runs else check_job(job, services)
            for index, job in enumerate(self._jobs)
        ]
        with services.stop.obeying():
            engine, loader = stacker(members, self._data, self._placement)
        with self._checked(runs, engine, loader):
            for run in runs:
                restore(run, engine, loader, services, fill_slot=True)
            while runs:
                leaving, step = self._leaving(members), runs[0].step
                engine.keep([slot for slot in range(len(members)) if leaving.get(slot, inf) > step])
                ends = [end for end in leaving.values() if end > step]
                self._advance(runs, engine, loader, min([max(run.end for run in runs), *ends]))
                _close_ended(runs, engine, loader)
                runs = [run for run in runs if run.continues and not services.stopping()]

    def _leaving(self, members: Sequence[Job]) -> dict[int, int]:
        """For the slot of each finished run, the step after which it leaves the stack.

        After a kill, the others may go on from a checkpoint of before that step.
        """
        return {
            slot: leaves_after(members[slot], summary.steps)
            for slot, summary in enumerate(self.summaries())
            if summary and summary.finished
        }

    def _train_sharing_prefixes(self) -> None:
        """Train each stretch that several runs share once. They then fork from its checkpoint.

        A lone run is the case of one run, and one stretch.
        """
        runs, services, placement = list(self._runs.values()), self._services, self._placement
        processes = services.processes
        loader = BatchLoader(
            runs[0].job, placement.data(self._data), processes.rank, placement.device
        )
        pending = _groups(runs, from_origin=True)
        while pending and not services.stopping():
            group = pending.pop(0)
            self._train_stretch(group, loader)
            pending[:0] = _groups([run for run in group if run.continues])

    def _train_stretch(self, group: list[Run], loader: BatchLoader) -> None:
        """Train runs as one, for as long as their schedules agree."""
        first, services = group[0], self._services
        learner = Learner(first.job, self._data, self._placement, services.processes)
        engine = EagerEngine(learner)
        with self._checked(group, engine, loader):
            if first.recorder.is_open:
                state = engine.strategy.read(files.path_of(first.job.folder, first.step))
                engine.load(0, state.pop("engine"))
                loader.go_to(state)
            else:
                for run in group:
                    restore(run, engine, loader, services, fill_slot=run is first)
            has_changed = learner.watch_unsaved_state() if len(group) > 1 else None
            limit = first.step + _STEPS_COMPARED_AT_ONCE if len(group) > 1 else None
            until = shared_until([run.schedules for run in group], first.step, limit)
            self._advance(group, engine, loader, until)
            if has_changed and not services.stopping() and has_changed():
                # The new checkpoints lack that state, so the runs must not resume from them.
                for run in (run for run in group if run.recorder.writes):
                    files.prune(run.job.folder, range(run.first_step + 1))
                raise RunnerError("a part keeps state that a checkpoint does not hold")
            _close_ended(group, engine, loader)

    @contextmanager
    def _checked(self, runs: list[Run], engine: Engine, loader: BatchLoader) -> Iterator[None]:
        """Check a new model, and let it train. Meanwhile a signal waits for the update to end."""
        job = max(runs, key=lambda run: run.end).job
        for text in model_warnings(job, engine.model, engine.task):
            if text not in self._services.warned:
                self._services.warned.add(text)
                console.warn(text)
        # Each run of a sweep must find the user's globals as a run on its own would.
        with changes_undone(code_of(engine.model, engine.task) if self._quiet else []):
            check_batch_norm(job, engine, self._data, self._placement)
            sanity_check_evaluation(job, engine, loader, sorted({run.slot for run in runs}))
            with self._services.stop.deferring():
                yield

    def _advance(self, runs: list[Run], engine: Engine, loader: BatchLoader, until: int) -> None:
        first, clock, services = runs[0].step, time.monotonic(), self._services
        # A callback may send a signal to end the run at its own step.
        stopping = services.stopping if runs[0].job.callbacks else services.throttled_stopping()
        with closing(Progress(loader.timeline, first, until, self._quiet)) as progress:
            advance(runs, engine, loader, until, progress.show, stopping)
        seconds, seen = time.monotonic() - clock, loader.timeline.examples_seen
        for run in runs:
            run.recorder.note_pace(seen(run.step) - seen(first), seconds)
            run.recorder.summary.peak_memory_bytes = self._placement.peak_memory()
            run.recorder.note_warnings(loader.warnings)
            run.update_summary()
            run.save(engine, loader)

    def record_failure(self, error: Exception) -> None:
        """Mark the open runs as failed. A new run with a bad config leaves no folder."""
        # A run of a sweep has a name, and keeps its folder to say why it failed.
        bad_config = isinstance(error, ConfigError) and self._jobs[0].name is None
        for index in self._unfinished:
            job, run, fresh = self._jobs[index], self._runs.get(index), not self._earlier[index]
            with suppress(WriteError):
                if run and run.recorder.is_open:
                    run.step = run.recorder.last_step
                    run.update_summary()
                    run.recorder.close("failed", _cause(error))
                    run.recorder.settle()
                elif fresh and not (bad_config or self._jobs[1:] or (run and run.recorder.opened)):
                    recorder = Recorder(job, None)
                    recorder.open(self._services.wandb)
                    recorder.close("failed", _cause(error))
                    recorder.settle()
            if bad_config and fresh and not (run and run.recorder.last_step):
                run_folder.discard(job.folder, self._own_wandb)


def _groups(runs: Sequence[Run], from_origin: bool = False) -> list[list[Run]]:
    """Group the runs whose next update is the same (`from_origin`: and all earlier ones)."""
    groups = []
    for step in dict.fromkeys(run.step for run in runs):
        here = [run for run in runs if run.step == step]
        parent, record = here[0].parent, here[0].recorder.summary.parent
        origin = parent.step if parent else record["step"] if record else 0
        first = origin if from_origin else step
        groups += group_by_prefix(here, lambda run: run.schedules, first, step + 1)
    return groups


def _close_ended(runs: Sequence[Run], engine: Engine, loader: BatchLoader) -> None:
    """Test and close the runs that have reached their end, and close the diverged ones."""
    ended = [run for run in runs if run.step == run.end and not run.divergence]
    # Runs that share a slot may each have their best evaluation at another step.
    share_a_slot = len({run.slot for run in ended}) < len(ended)
    separately = share_a_slot and runs[0].job.trainer.select == "best"
    for group in [[run] for run in ended] if separately else [ended]:
        _complete(group, engine, loader)
    for run in runs:
        if run.divergence:
            run.recorder.close("diverged", run.divergence)


def _complete(runs: Sequence[Run], engine: Engine, loader: BatchLoader) -> None:
    for run in runs:
        run.restore_best(engine)
    if runs and loader.data.test:
        with closing(loader.held_out(loader.data.test)) as batches:
            totals = engine.evaluate(batches, [run.slot for run in runs])
        for run in runs:
            run.add_test(totals[run.slot])
            run.update_summary()
    for run in (run for run in runs if not run.divergence):
        if not run.job.short:
            weights = engine.strategy.full_state_dict(engine.weights(run.slot))
            if run.recorder.writes:
                export_model(run.job.folder, engine.model, weights, loader.data)
        run.recorder.close("completed")
        # Only now: after a kill, an open run with no checkpoint would take its stack back to 0.
        run.prune()


def _print_startup(run: Run, data: Data, placement: Placement) -> None:
    run.announces = True
    console.say(startup_message(run.job, run.schedules, data, placement))
    warnings = [notice.text for notice in run.job.notices]
    if run.parent:
        console.say(f"Branching from {display_path(run.parent.folder)} after step {run.step:,}.")
        warnings += run.parent.warnings
    for warning in warnings:
        console.warn(warning)


def _cause(error: Exception) -> str:
    if isinstance(error, RunnerError):
        return first_line(error)
    text = traceback.format_exception_only(error)[0].strip()
    # The other lines of CUDA's errors are advice on debugging.
    return text.partition("\n")[0] if isinstance(error, torch.AcceleratorError) else text
