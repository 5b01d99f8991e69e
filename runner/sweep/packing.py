"""Which of a sweep's runs train together, and on how many workers.

Runs train together as a stack (one batched computation) or as a tree (their common first updates
are computed once, and they fork from there). No rule here looks at a clock, so a sweep repeats
exactly unless memory is short.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import torch

from runner.base import console
from runner.config.job import Job
from runner.config.key_roles import Role, keys_with
from runner.config.param_groups import traits
from runner.config.run_families import family_of, free_in_a_stack
from runner.config.same_experiment import experiment_of
from runner.stacking.probe import Probe
from runner.store.sweep_manifest import Form, Unit
from runner.sweep.capacity import MB, Capacity
from runner.sweep.job_checks import differences
from runner.sweep.prober import Prober
from runner.training.devices import gpu_count
from runner.training.run import validates_only_at_its_end
from runner.training.shared_prefix import group_by_prefix, sample, updates_needed
from runner.training.shared_services import Services

_MAX_RUNS_TOGETHER = 24
# Work is a run's size times its updates. This much for each worker repays compiling.
_WORK_TO_COMPILE = 100_000 * MB
# This much in all, about two seconds of training, repays starting workers.
_WORK_FOR_WORKERS = 2500 * MB
_FEWEST_UPDATES_TO_STACK = 200
# A tree that computes less than this share of its runs' updates beats a stack.
_TREE_BEATS_STACK = 0.4
_FEWEST_UPDATES_FOR_WORKERS = 5000
# A study keeps the workers of its first round, and trains about this many times that round.
_ROUNDS = 8

_SCHEDULE = keys_with(Role.SCHEDULE)
# Schedule keys that a share of the run turns into different numbers of steps.
_DURATION_KEYS = tuple(f"scheduler.{key}" for key in ("warmup", "length", "decay", "milestones"))


class Plan(NamedTuple):
    units: list[Unit]
    workers: int
    # What trains together, and why the rest does not.
    lines: list[str]
    notes: list[str]


class Packer:
    def __init__(
        self,
        jobs: Mapping[int, Job],
        services: Services,
        in_process: str | None = None,
        slurm: Mapping[str, Any] | None = None,
        prober: Prober | None = None,
    ) -> None:
        """`jobs` are by number. `in_process` says why each must train alone and in this process."""
        self._jobs, self._services, self._in_process = jobs, services, in_process
        self._first = next(iter(jobs.values()))
        self._prober = prober or Prober(services.data_cache)
        self._capacity = Capacity(self._first, services, slurm, self._prober)
        self._resolved = {number: experiment_of(job).resolved for number, job in jobs.items()}
        self._schedules = cache(lambda number: jobs[number].schedules())
        self._differences = dict(zip(jobs, differences(list(jobs.values())), strict=True))
        self._stacks_of_one = False
        self._notes: list[str] = []

    def plan(self, numbers: Collection[int], spread: bool, busy: int = 0) -> Plan:
        """For the jobs with these `numbers`. `spread` splits stacks so that no worker is idle,
        where some may be `busy` already."""
        self._stacks_of_one = spread
        units = self._units(numbers)
        split = self._spread(units, max(1, self._capacity.max_workers - busy))
        if spread or (units and self._workers(split) > 1):
            units = split
        notes = list(dict.fromkeys(self._notes))
        workers = self._workers(units, _ROUNDS if spread else 1)
        return Plan(units, workers, self._describe(units), notes)

    def _units(self, numbers: Collection[int]) -> list[Unit]:
        """Divide these jobs into stacks, trees and lone runs."""
        keys = self._first.sweep
        joinable = [number for number in numbers if self._can_train_together(number)]
        trees = self._trees(joinable) if keys.share_prefix else []
        stacks: list[Unit] = []
        if keys.stack is not False:
            cheap = [t for t in trees if self._cost(t) < _TREE_BEATS_STACK * self._length(t)]
            taken = set() if keys.stack else {number for tree in cheap for number in tree}
            stacks = self._stacks([n for n in joinable if n not in taken])
            stacked = {number for stack in stacks for number in stack.runs}
            trees = [[number for number in tree if number not in stacked] for tree in trees]
        units = stacks + [Unit(t) for t in trees if t]
        placed = {number for unit in units for number in unit.runs}
        units += [Unit([number]) for number in numbers if number not in placed]
        if keys.share_prefix:
            self._suggest_a_warmup_in_steps(joinable)
        return sorted(units, key=lambda unit: unit.runs[0])

    def _spread(self, units: list[Unit], workers: int) -> list[Unit]:
        """Halve the largest stacks until every worker gets the same number of units."""
        while len(units) % workers and len(units) < 2 * workers:
            stacks = [unit for unit in units if unit.stacked]
            wide = [s for s in stacks if self._gains(replace(s, runs=s.runs[1::2]))]
            if not wide:
                break
            largest = max(wide, key=lambda unit: self._length(unit.runs))
            units = [unit for unit in units if unit is not largest]
            halves = [replace(largest, runs=own) for own in self._halves(largest.runs)]
            units += [half if self._gains(half) else Unit(half.runs) for half in halves]
        # The longest first, so that the workers end together.
        return sorted(units, key=lambda unit: -self._length(unit.runs))

    def _gains(self, stack: Unit) -> bool:
        """In a study even a stack of one may: a small run's recording is faster than its model."""
        if len(stack.runs) != 1 or not self._stacks_of_one or stack.form != "recorded":
            return len(stack.runs) > 1
        return self._capacity.gains_alone(self._probe(stack.runs[0], 0))

    def _halves(self, stack: list[int]) -> tuple[list[int], list[int]]:
        """Two stacks with about as many updates each. `stack` has its longest runs first."""
        halves: tuple[list[int], list[int]] = [], []
        for length, alike in groupby(stack, lambda number: self._length([number])):
            own, (lighter, heavier) = list(alike), sorted(halves, key=self._length)
            behind = (self._length(heavier) - self._length(lighter)) / length
            cut = math.ceil((len(own) + behind) / 2)
            lighter += own[:cut]
            heavier += own[cut:]
        return halves

    def _workers(self, units: Collection[Unit], rounds: int = 1) -> int:
        job = self._first
        if self._in_process or self._capacity.slurm or job.processes > 1:
            return 1
        if job.sweep.workers:
            return min(job.sweep.workers, len(units))
        if self._capacity.on_gpu:
            return 1 if ":" in job.trainer.device else min(gpu_count(), len(units))
        workers = min(torch.get_num_threads(), len(units))
        valid = [number for number, each in self._jobs.items() if each.steps]
        if workers == 1 or not valid or self._length(valid) < _FEWEST_UPDATES_TO_STACK:
            return 1
        sizes = [self._probe(number, 0).size for number in valid]
        work = sum(size * self._length([n]) for size, n in zip(sizes, valid, strict=True))
        updates, work = rounds * self._length(valid), rounds * work
        long = updates >= _FEWEST_UPDATES_FOR_WORKERS or work >= _WORK_FOR_WORKERS
        return workers if long and max(sizes) < self._capacity.memory_per_worker else 1

    def _cost(self, tree: list[int]) -> int:
        """The updates that a tree computes."""
        return updates_needed(list(map(self._schedules, tree)), self._origin(tree[0]))

    def _can_train_together(self, number: int) -> bool:
        job = self._jobs[number]
        why = self._in_process
        if not why and job.origin.uses_own_folder:
            why = "a key holds each run's own folder"
        if not why and self._services.data_cache.is_stateful(job):
            why = "reading the data changes it"
        if why:
            self._notes.append(f"Runs train one at a time: {why}.")
            return False
        if job.steps and not all(scheduling.kind for scheduling in job.schedulers):
            schedules = self._schedules(number)
            try:
                for t in sample(range(0 if schedules.depends_on_training else schedules.main.end)):
                    schedules.at(t)
            except (Exception, SystemExit):
                # A user's curve that raises does so again in its own run, which then fails alone.
                return False
        return bool(job.steps)

    def _trees(self, numbers: Iterable[int]) -> list[list[int]]:
        def free(job: Job) -> tuple[str, ...]:
            return (*_SCHEDULE, "optimizer.lr") if job.optimizer.built_in else _SCHEDULE

        known = [
            number
            for number in numbers
            if not self._schedules(number).depends_on_training
            and all(part.name != "torch" for part in self._jobs[number].parts)
        ]
        trees = []
        for family in self._families(known, free):
            origin = self._origin(family[0])
            # Every warmup from 0 shares its first update, which is not worth a checkpoint.
            worthwhile = max(2, min(self._length([number]) for number in family) // 50)
            until = origin + worthwhile
            for tree in group_by_prefix(family, self._schedules, origin, until, sampled=True):
                trees += _split(tree, _MAX_RUNS_TOGETHER) if len(tree) > 1 else []
        return trees

    def _stacks(self, numbers: Iterable[int]) -> list[Unit]:
        stacks: list[Unit] = []
        for family in self._families(numbers, free_in_a_stack):
            if len(family) == 1 and not self._stacks_of_one:
                continue
            if obstacle := self._obstacle(family):
                self._notes.append(f"Not stacked: {obstacle}.")
                continue
            trial = self._probe(family[0], self._capacity.largest)
            # Rows of one seed share the work of making their batches and their dropout.
            place = {n: (-self._length([n]), self._jobs[n].seed) for n in family}
            family.sort(key=place.__getitem__)
            groups = [family]
            if trial.unrecordable:
                # By length too: without a recording, a stack's last run is slower than a lone one.
                groups = [list(own) for _, own in groupby(family, place.__getitem__)]
            if len(groups) > 1:
                keys = ("lengths", "seeds")
                across = [k for i, k in enumerate(keys) if len({p[i] for p in place.values()}) > 1]
                why = f"{self._model_label(family[0])}: {trial.unrecordable}"
                self._notes.append(f"Not stacked across {' or '.join(across)}: {why}.")
            form = self._form(family, trial)
            width = max(2, min(_MAX_RUNS_TOGETHER, self._capacity.rows(trial)))
            parts = [part for group in groups for part in _split(group, width)]
            stacks += filter(self._gains, [Unit(p, True, form, trial.fast_layers) for p in parts])
        return stacks

    def _obstacle(self, family: list[int]) -> str | None:
        """Why none of these runs may go into a stack."""
        job = self._jobs[family[0]]
        trainer = job.trainer
        short = self._length(family) < _FEWEST_UPDATES_TO_STACK
        obstacles = {
            "runs with callbacks train alone": job.callbacks,
            **{f"{part} has no stacked form": not traits(part).per_row for part in job.optimizers},
            "each fp16 run has its own loss scale": trainer.precision == "fp16",
            "each run takes every process": job.processes > 1,
            "the runs are too short to gain": short and not self._first.sweep.stack,
        }
        if obstacle := next((reason for reason, holds in obstacles.items() if holds), None):
            return obstacle
        trial, model = self._probe(family[0], self._capacity.largest), self._model_label(family[0])
        evaluations = {(self._length([n]), self._between_validations(n)) for n in family}
        differ = len(evaluations) > len(dict(evaluations)) or trainer.early_stopping
        if trial.stateful and (differ or trainer.ema is not None):
            return f"{model}: calling it changes a Python value, and the runs' evaluations differ"
        if obstacle := trial.obstacle or (trial.unrecordable if trainer.compile else None):
            return f"{model}: {obstacle}"
        if self._capacity.too_large(trial):
            fits = 2 * trial.size < self._capacity.memory_per_worker
            outcome = "would not gain" if fits else "would not fit in memory"
            return f"{model} takes {trial.size / MB:,.0f} MB a run, so a stack {outcome}"
        return None

    def _between_validations(self, number: int) -> int:
        job = self._jobs[number]
        once = validates_only_at_its_end(job, self._schedules(number))
        return job.updates if once else job.timeline.between_evaluations(job.trainer.eval_every)

    def _model_label(self, number: int) -> str:
        job, swept = self._jobs[number], self._differences[number]
        keys = [word for word in swept if word.startswith("model.")]
        task = [] if job.task.built_in else [f"task={job.option(job.task)}"]
        return " ".join([f"model={job.option(job.model)}", *keys, *task])

    def _form(self, family: list[int], trial: Probe) -> Form:
        job = self._jobs[family[0]]
        if trial.unrecordable:
            return "called"
        work = trial.size * self._length(family) / self._capacity.max_workers
        repays = not self._capacity.on_gpu and work >= _WORK_TO_COMPILE
        wanted = job.trainer.compile or (repays if job.sweep.compile is None else job.sweep.compile)
        return "compiled" if wanted else "recorded"

    def _probe(self, number: int, stack_below: float) -> Probe:
        job, resolved = self._jobs[number], self._resolved[number]
        return self._prober.probe(job, resolved, self._capacity.placement, stack_below)

    def _families(
        self, numbers: Iterable[int], free: Callable[[Job], tuple[str, ...]]
    ) -> list[list[int]]:
        """Group the runs that differ only in the keys that `free` returns."""
        families = defaultdict(list)
        for number in numbers:
            job = self._jobs[number]
            families[family_of(job, self._resolved[number], free(job))].append(number)
        return list(families.values())

    def _suggest_a_warmup_in_steps(self, numbers: Iterable[int]) -> None:
        free = (*keys_with(Role.LENGTH), "trainer.eval_every", *_DURATION_KEYS)
        for family in self._families(numbers, lambda _: free):
            scheduler = self._jobs[family[0]].scheduler
            warmups = {self._schedules(number).main.params.warmup for number in family}
            spelled = {self._jobs[number].scheduler.shared.warmup for number in family}
            flat = scheduler.kind in ("wsd", "constant", "multistep", "inverse_sqrt")
            if flat and len(warmups) > 1 and len(spelled) == 1:
                self._notes.append(
                    f"Only scheduler.warmup={scheduler.shared.warmup} keeps these budgets from "
                    f"sharing their first updates; scheduler.warmup={min(warmups)} would let them."
                )

    def _origin(self, number: int) -> int:
        """The step that it branches from, or 0."""
        return (self._jobs[number].steps or [1])[0] - 1

    def _length(self, numbers: Iterable[int]) -> int:
        return sum(self._jobs[number].updates for number in numbers)

    def _describe(self, units: Collection[Unit]) -> list[str]:
        lines = []
        if stacks := [unit.runs for unit in units if unit.stacked]:
            runs = console.count(sum(map(len, stacks)), "run")
            compiled = ", compiled" if any(unit.form == "compiled" for unit in units) else ""
            lines.append(f"{runs} train in {console.count(len(stacks), 'stack')}{compiled}.")
        if trees := [unit.runs for unit in units if len(unit.runs) > 1 and not unit.stacked]:
            whole, computed = sum(map(self._length, trees)), sum(map(self._cost, trees))
            lines.append(
                f"{console.count(sum(map(len, trees)), 'run')} share their first updates: "
                f"{computed:,} are computed for their {whole:,}."
            )
        return lines


def _split(numbers: list[int], most: int) -> list[list[int]]:
    """Split into the fewest parts of at most `most`, all of about one size."""
    size = math.ceil(len(numbers) / math.ceil(len(numbers) / most))
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]
