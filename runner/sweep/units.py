"""Which of a sweep's runs train together, and on how many workers.

Every rule here is fixed, and none looks at a clock, so that a sweep repeats exactly.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

import torch

from runner import console
from runner.config.experiment import LENGTH, ROUNDING, within
from runner.optim.rows import SCALARS
from runner.schedules.bundle import Schedules
from runner.sweep.manifest import Unit
from runner.sweep.plan import Planned
from runner.training.devices import gpus, place
from runner.training.plan import Services, plan_run
from runner.training.prefixes import alike_through, updates_needed
from runner.training.probe import Probe, probe

_MB = 2**20
# Above these sizes of one run, arithmetic outweighs the overhead that a stack shares.
_GAINS_BELOW = {"cpu": 4 * _MB, "cuda": 256 * _MB}
_CPU_STACK_BYTES = 1024 * _MB
_WIDEST = 24
_FEWEST_UPDATES_TO_STACK = 200
# A tree that computes less than this share of its runs' updates beats a stack.
_TREE_BEATS_STACK = 0.4
_FEWEST_UPDATES_FOR_WORKERS = 5000
_WORKERS_BELOW = 64 * _MB

_SCHEDULE = ("scheduler", "lr_scale", *LENGTH, "trainer.eval_every")


@dataclass
class Arranger:
    """`planned` is by number in the sweep."""

    planned: Mapping[int, Planned]
    services: Services
    # Why every run must train alone and in this process, if it must.
    solitary: str | None = None
    notes: list[str] = field(default_factory=list)
    _probes: dict[str, Probe] = field(default_factory=dict)

    def units(self, numbers: Collection[int]) -> list[Unit]:
        keys = self.planned[next(iter(self.planned))].job.settings.sweep
        sound = [number for number in numbers if self._may_join(self.planned[number])]
        trees = self._trees(sound) if keys.share_prefix else []
        stacks: list[list[int]] = []
        if keys.stack is not False:
            lean = [t for t in trees if self.cost(t) < _TREE_BEATS_STACK * self._length(t)]
            taken = set() if keys.stack else {number for tree in lean for number in tree}
            stacks = self._stacks([n for n in sound if n not in taken], forced=bool(keys.stack))
            stacked = {number for stack in stacks for number in stack}
            trees = [[number for number in tree if number not in stacked] for tree in trees]
        units = [Unit(stack, stacked=True) for stack in stacks] + [Unit(t) for t in trees if t]
        placed = {number for unit in units for number in unit.runs}
        units += [Unit([number]) for number in numbers if number not in placed]
        if keys.share_prefix:
            self._suggest_a_warmup_in_steps(sound)
        return sorted(units, key=lambda unit: unit.runs[0])

    def workers(self, units: Collection[Unit]) -> int:
        settings = next(iter(self.planned.values())).job.settings
        if self.solitary or settings.processes > 1:
            return 1
        if settings.sweep.workers:
            return min(settings.sweep.workers, len(units))
        if place(settings.trainer).device.type == "cuda":
            return 1 if ":" in settings.trainer.device else min(gpus(), len(units))
        workers = min(torch.get_num_threads(), len(units))
        sound = [number for number, one in self.planned.items() if one.schedules]
        if workers == 1 or self._length(sound) < _FEWEST_UPDATES_FOR_WORKERS:
            return 1
        return workers if all(self._probe(n, 0).size < _WORKERS_BELOW for n in sound) else 1

    def cost(self, tree: list[int]) -> int:
        """The updates that a unit that is not stacked computes."""
        first = self.planned[tree[0]]
        return (
            updates_needed(list(map(self._schedules, tree)), first.origin) if first.schedules else 0
        )

    def _may_join(self, one: Planned) -> bool:
        own_folder = any("${hydra" in formula for formula in one.job.origin.formulas.values())
        if self.solitary or own_folder:
            why = self.solitary or "a key holds each run's own folder"
            self._note(f"Runs train one at a time: {why}.")
        return _has_sound_curves(one) and not (self.solitary or own_folder)

    def _trees(self, numbers: Iterable[int]) -> list[list[int]]:
        def free(one: Planned) -> tuple[str, ...]:
            return (*_SCHEDULE, *["optimizer.lr"] * bool(one.job.settings.optimizer.built_in))

        known = [
            number
            for number in numbers
            if not self._schedules(number).depends_on_training
            and all(part.name != "torch" for part in self.planned[number].job.settings.parts)
        ]
        trees = []
        for family in self._families(known, free):
            origin = self.planned[family[0]].origin
            # Every warmup from 0 shares its first update, which is not worth a checkpoint.
            worthwhile = max(2, min(self._length([number]) for number in family) // 50)
            for tree in alike_through(family, self._schedules, origin, origin + worthwhile):
                trees += _split(tree, _WIDEST) if len(tree) > 1 else []
        return trees

    def _stacks(self, numbers: Iterable[int], forced: bool) -> list[list[int]]:
        def free(one: Planned) -> tuple[str, ...]:
            scalars = SCALARS.get(one.job.settings.optimizer.name, ("lr",))
            return (*_SCHEDULE, "trainer.clip_grad_norm", *(f"optimizer.{k}" for k in scalars))

        stacks = []
        for family in self._families(numbers, free, by_length=True):
            if len(family) == 1:
                continue
            width, obstacle = self._width(family, forced)
            if obstacle:
                self._note(f"Not stacked: {obstacle}.")
            else:
                stacks += [stack for stack in _split(family, width) if len(stack) > 1]
        return stacks

    def _width(self, family: list[int], forced: bool) -> tuple[int, str | None]:
        """How many of these runs may go into one stack, or why none may."""
        job = self.planned[family[0]].job
        settings, trainer, optimizer = job.settings, job.settings.trainer, job.settings.optimizer
        obstacles = {
            "runs with callbacks train alone": settings.callbacks,
            "runs with param_groups train alone": settings.param_groups,
            f"{optimizer} has no stacked form": not optimizer.built_in
            or optimizer.name not in SCALARS,
            "each fp16 run has its own loss scale": trainer.precision == "fp16",
            "trainer.compile is on": trainer.compile,
            "each run takes every process": settings.processes > 1,
            "the runs are too short to gain": not forced
            and self._length(family) < _FEWEST_UPDATES_TO_STACK,
        }
        if obstacle := next((reason for reason, holds in obstacles.items() if holds), None):
            return 1, obstacle
        device = place(trainer).device
        room = _CPU_STACK_BYTES
        if device.type == "cuda":
            room = torch.cuda.get_device_properties(device).total_memory // 4
        limit = room / 2 if forced else min(room / 2, _GAINS_BELOW[device.type])
        found, model = self._probe(family[0], limit), f"model={job.option(settings.model)}"
        model = " ".join([model, *(w for w in (job.name or "").split() if w.startswith("model."))])
        if found.obstacle:
            return 1, f"{model}: {found.obstacle}"
        if found.size >= limit:
            outcome = "would not fit in memory" if found.size >= room / 2 else "would not gain"
            return 1, f"{model} takes {found.size / _MB:,.0f} MB a run, so a stack {outcome}"
        return min(_WIDEST, room // max(1, found.size)), None

    def _probe(self, number: int, stack_below: float) -> Probe:
        one = self.planned[number]
        keys = ("data", "model", "task", "trainer.precision")
        resolved = {k: v for k, v in one.resolved.items() if within(k, keys)}
        key = json.dumps([resolved, one.job.settings.trainer.batch_size])
        if key not in self._probes:
            try:
                self._probes[key] = probe(plan_run(one.job, self.services), stack_below)
            except Exception as error:
                # The run itself will report it.
                self._probes[key] = Probe(2**62, f"a trial batch raised {type(error).__name__}")
        return self._probes[key]

    def _families(
        self,
        numbers: Iterable[int],
        free: Callable[[Planned], tuple[str, ...]],
        by_length: bool = False,
    ) -> list[list[int]]:
        """The runs that differ only in their `free` keys."""
        families = defaultdict(list)
        for number in numbers:
            one = self.planned[number]
            names, trainer = free(one), one.job.settings.trainer
            fixed = {key: value for key, value in one.resolved.items() if not within(key, names)}
            how = [getattr(trainer, key) for key in (*ROUNDING, "save", "num_workers")]
            length = by_length and self._length([number])
            families[json.dumps([fixed, how, length], sort_keys=True)].append(number)
        return list(families.values())

    def _suggest_a_warmup_in_steps(self, numbers: Iterable[int]) -> None:
        for family in self._families(numbers, lambda _: (*LENGTH, "trainer.eval_every", *_SPANS)):
            scheduler = self.planned[family[0]].job.settings.scheduler
            warmups = {self._schedules(number).main.span.warmup for number in family}
            spelled = {
                self.planned[number].job.settings.scheduler.shared.warmup for number in family
            }
            flat = scheduler.kind in ("wsd", "constant", "multistep", "inverse_sqrt")
            if flat and len(warmups) > 1 and len(spelled) == 1:
                self._note(
                    f"Only scheduler.warmup={scheduler.shared.warmup} keeps these budgets from "
                    f"sharing their first updates; scheduler.warmup={min(warmups)} would let them."
                )

    def _schedules(self, number: int) -> Schedules:
        schedules = self.planned[number].schedules
        assert schedules
        return schedules

    def _length(self, numbers: Iterable[int]) -> int:
        return sum(self.planned[number].updates for number in numbers)

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def describe(self, units: Collection[Unit], workers: int) -> list[str]:
        lines = []
        if stacks := [unit.runs for unit in units if unit.stacked]:
            runs = console.count(sum(map(len, stacks)), "run")
            lines.append(f"{runs} train in {console.count(len(stacks), 'stack')}.")
        if trees := [unit.runs for unit in units if len(unit.runs) > 1 and not unit.stacked]:
            whole, computed = sum(map(self._length, trees)), sum(map(self.cost, trees))
            lines.append(
                f"{console.count(sum(map(len, trees)), 'run')} share their first updates: "
                f"{computed:,} are computed for their {whole:,}."
            )
        if workers > 1:
            lines.append(f"{workers} workers.")
        return [*lines, *self.notes]


# Schedule keys that a share of the run turns into different numbers of steps.
_SPANS = tuple(f"scheduler.{key}" for key in ("warmup", "length", "decay", "milestones"))


def _has_sound_curves(one: Planned) -> bool:
    """A user's curve that raises does so again in its own run, which then fails alone."""
    settings, schedules = one.job.settings, one.schedules
    curves = [settings.scheduler, *(group.scheduler for group in settings.param_groups.values())]
    if schedules and any(curve and not curve.part.built_in for curve in curves):
        try:
            for t in range(0 if schedules.depends_on_training else schedules.main.end):
                schedules.at(t)
        except Exception:
            return False
    return bool(schedules)


def _split(numbers: list[int], most: int) -> list[list[int]]:
    """Into the fewest parts of about one size."""
    size = math.ceil(len(numbers) / math.ceil(len(numbers) / most))
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]
