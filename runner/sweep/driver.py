"""Driving a sweep: add jobs, train them, read their results, and add more."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from runner.base import console
from runner.config.job import Job
from runner.config.same_experiment import experiment_of
from runner.config.sections import LoggerKeys, SweepKeys
from runner.store.results import Excluded, Result, read_result
from runner.store.run_folder import locked, previous_run, require_same_data
from runner.store.sweep_manifest import Manifest, Unit
from runner.sweep.dispatch import Dispatcher, Overlap
from runner.sweep.job_checks import check_with_data, distinct, named
from runner.sweep.launch_context import LaunchContext, moved
from runner.sweep.packing import Packer
from runner.sweep.prober import Prober, gpu_workers
from runner.sweep.progress import show_progress
from runner.sweep.run_folders import Identities, assign_folders, earlier_manifest
from runner.sweep.slurm_jobs import require_no_jobs
from runner.sweep.work_item import Outcomes, WorkItem
from runner.training.data_cache import grouped_by_data
from runner.training.shared_services import Services

T = TypeVar("T")

_NO_OVERLAP = Overlap()


class Sweep(ExitStack):
    """A context manager that keeps the folder's lock, the workers and the data between rounds."""

    def __init__(self, context: LaunchContext, command: Sequence[str] = ()) -> None:
        """`command` is the words after `python -m runner`, for the record."""
        super().__init__()
        self.services = Services()
        # Those that were added since the last round, by number.
        self.jobs: dict[int, Job] = {}
        self.context, self._command = context, list(command)
        self._manifest, self._locked = Manifest(), False
        self._identities: Identities = {}
        self._prober = Prober(self.services.data_cache)
        self._dispatcher = Dispatcher(context, self.services)

    @property
    def wandb_group(self) -> str:
        return self._manifest.group

    @property
    def busy(self) -> int:
        """How many units wait or train, after a `train` that returned early."""
        return self._dispatcher.busy

    @property
    def cpu_workers(self) -> int:
        """What sweep.workers=auto comes to on a CPU. 1 until the first jobs have been packed."""
        return self._dispatcher.cpu_workers(self._manifest)

    @property
    def has_stacks(self) -> bool:
        return any(unit.stacked for unit in self._manifest.units)

    def add(self, jobs: Sequence[Job], whole: bool = False) -> list[int]:
        """Check them, and give each a number. Jobs of one experiment and seed share theirs.

        `whole` refuses a folder that holds any other runs, or runs of other code.
        """
        with self.services.processes.sharing_errors():
            jobs = [
                check_with_data(job, self.services) if job.steps is None else job for job in jobs
            ]
            new = named(distinct(jobs))
            if not self._manifest.runs:
                # Once to refuse a wrong folder before touching it, and again under its lock.
                assign_folders(new, self.context, self._earlier_manifest(), whole, {})
                self.open()
            placed = assign_folders(new, self.context, self._manifest, whole, self._identities)
        self.jobs = dict(sorted((self.jobs | placed).items()))
        if whole:
            self._require_same_code()
        if len(new) == len(jobs):
            return list(placed)
        numbers = {experiment_of(job).identity: n for job, n in zip(new, placed, strict=True)}
        return [numbers[experiment_of(job).identity] for job in jobs]

    def run(self) -> None:
        """Pack and train the jobs, saying how each one ends."""
        for line in self.pack():
            console.say(f"  {line}")
        self._train_with_progress()

    def resume(self, manifest: Manifest, jobs: Sequence[Job]) -> None:
        """Train all of a manifest's jobs, packed as they were."""
        self.lock()
        self._manifest, self.jobs = manifest, dict(enumerate(jobs))
        if manifest.slurm != self.context.slurm:
            manifest.slurm = self.context.slurm
            self.on_rank_zero(partial(manifest.write, self.context.folder))
        if self.updates_left():
            self._require_same_code()
            with self.services.processes.sharing_errors():
                for job in grouped_by_data(jobs, lambda job: job):
                    self._require_same_data(job)
        self._train_with_progress()

    def open(self) -> None:
        """Take the folder, with the runs and the workers that it has from before."""
        self.lock()
        self._manifest = self._earlier_manifest()

    def lock(self) -> None:
        """Take the folder, unless this sweep has it already. Rank 0 holds it."""
        if not self._locked:
            self.on_rank_zero(lambda: self.enter_context(locked(self.context.folder)))
            self.callback(self._dispatcher.close)
            if not self.context.slurm:
                self.on_rank_zero(partial(require_no_jobs, self.context.folder))
        self._locked = True

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Every process gets the result of `work`, or an error if it fails."""
        with self.services.processes.sharing_errors():
            return self.services.processes.on_rank_zero(work)

    def result(self, number: int, job: Job | None = None) -> Result | Excluded:
        folder = self.context.folder / self._manifest.runs[number].folder
        return self.on_rank_zero(partial(read_result, folder, job))

    def pack(self, spread: bool = False) -> list[str]:
        """Decide which runs train together, and save that. Returns lines that describe it.

        `spread` always splits stacks so that no worker is idle, which suits a study's rounds.
        """
        manifest = self._manifest
        with self.services.processes.sharing_errors():
            # Runs that an earlier round or command packed stay as they were.
            numbers = manifest.unpacked(self.jobs)
            in_process, launcher = self.context.in_process, self.context.slurm
            apart = not (launcher or in_process) and gpu_workers(next(iter(self.jobs.values()))) > 1
            with self._prober.in_subprocess() if apart else nullcontext():
                packer = Packer(self.jobs, self.services, in_process, launcher, self._prober)
                units, workers, lines, notes = packer.plan(numbers, spread, self.busy)
            if not manifest.units:
                manifest.workers = workers
                if workers > 1:
                    manifest.threads = max(1, torch.get_num_threads() // workers)
            manifest.in_process, manifest.slurm = bool(in_process), launcher
            self._save(units)
        if manifest.workers > 1:
            lines.append(f"{manifest.workers} workers.")
        return [*lines, *notes]

    def hand_over(self) -> dict[int, Job]:
        """The jobs, for another launcher to train one by one."""
        self._save([Unit([number]) for number in self._manifest.unpacked(self.jobs)])
        jobs, self.jobs = self.jobs, {}
        return jobs

    def updates_left(self) -> dict[int, int]:
        """The updates that each unfinished job has yet to make, by its number."""
        earlier = self.on_rank_zero(lambda: {n: previous_run(j) for n, j in self.jobs.items()})
        return {
            number: max(1, self._manifest.runs[number].updates - (run.steps if run else 0))
            for number, run in earlier.items()
            if not (run and run.finished)
        }

    def queue(self, left: Mapping[int, int]) -> None:
        """Have `train` continue the stopped runs, retry the failed ones and start the rest."""
        jobs, self.jobs = self.jobs, {}
        first, waiting = next(iter(jobs.values())), []
        for unit in self._manifest.units:
            allowed = first.sweep.share_prefix
            if unit.stacked:
                allowed = first.sweep.stack is not False and first.processes == 1
            together = allowed and jobs.keys() >= set(unit.runs)
            for runs in [unit.runs] if together else [[number] for number in unit.runs]:
                if left.keys() & runs:
                    stack = unit if unit.stacked and together else None
                    wrapper = self.context.wrapper(jobs[runs[0]])
                    waiting.append(WorkItem({n: jobs[n] for n in runs}, stack, wrapper))
        self._dispatcher.add(grouped_by_data(waiting, lambda item: item.first), first.sweep)

    def train(self, overlap: Overlap = _NO_OVERLAP) -> Generator[Outcomes]:
        """Yields as each unit ends."""
        return self._dispatcher.train(self._manifest, overlap)

    def train_again(self, job: Job, first_folder: str | None, folder: Path) -> Result | Excluded:
        """Train a job anew in `folder`. If it first trained in a stack of this sweep, the whole
        stack trains again, so that its rounding is the same."""
        manifest = self._manifest
        number = next((n for n, run in enumerate(manifest.runs) if run.folder == first_folder), -1)
        stack = next((u for u in manifest.units if u.stacked and number in u.runs), None)
        stored = manifest.jobs(self.context.folder, manifest.processes)
        jobs = {n: stored[n] for n in stack.runs} if stack else {number: job}
        unlogged = LoggerKeys(mode="disabled")
        jobs = {
            n: replace(moved(each, folder / str(max(n, 0))), logger=unlogged)
            for n, each in jobs.items()
        }
        item = WorkItem(jobs, stack, self.context.wrapper(jobs[number]))
        self._dispatcher.add([item], SweepKeys())
        list(self.train())
        return self.on_rank_zero(partial(read_result, jobs[number].folder))

    def _train_with_progress(self) -> None:
        jobs, left = self.jobs, self.updates_left()
        self.queue(left)
        with closing(self.train()) as units:
            show_progress(jobs, left, units)

    def _require_same_code(self) -> None:
        code, jobs = self.services.user_code, self.jobs.values()
        self.on_rank_zero(lambda: code.require_unchanged([(j, previous_run(j)) for j in jobs]))

    def _require_same_data(self, job: Job) -> None:
        """The runs that are left must train on the data that the finished ones had."""
        earlier = self.on_rank_zero(partial(previous_run, job))
        if earlier and earlier.data_fingerprint:
            now = replace(job, data_fingerprint=self.services.data(job).fingerprint)
            require_same_data(now, earlier, job.folder)

    def _earlier_manifest(self) -> Manifest:
        return self.on_rank_zero(partial(earlier_manifest, self.context.folder))

    def _save(self, units: list[Unit]) -> None:
        self._manifest.units += units
        self._manifest.command = self._command
        self.on_rank_zero(partial(self._manifest.write, self.context.folder))
