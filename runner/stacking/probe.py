"""A trial of a model, to see how much memory it takes and in which form it can be stacked."""

import random
import sys
import textwrap
import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.base.errors import first_line, refusing_exit
from runner.base.holdings import generators_of, state_of
from runner.base.seeding import reseed
from runner.config.job import Job
from runner.data.feed import Feed
from runner.data.splits import Data
from runner.records.manifest import Form
from runner.schedules.bundle import MAIN, GroupRate
from runner.stacking.recording import Unstackable
from runner.stacking.stacked import assemble
from runner.training.assembly import build_model, build_task
from runner.training.devices import Placement
from runner.training.engine import Step
from runner.training.scoring import evaluating, sums_of

# The weights, their gradient, two moments, and a copy while a checkpoint is written.
_COPIES = 5
_MOST_STEPS = 20


@dataclass(frozen=True)
class Probe:
    # For one run: its weights and optimizer state, and what a batch keeps for the backward pass.
    size: int
    # Why it cannot be stacked at all, if that was asked and it cannot.
    obstacle: str | None = None
    # Why its update cannot be recorded, which a stack of several seeds needs.
    unrecordable: str | None = None


@refusing_exit()
def probe(job: Job, data: Data, placement: Placement, stack_below: float) -> Probe:
    """Stacking is tried only for a run smaller than `stack_below` bytes."""
    # With no rate, momentum, decay or clipping, what an optimizer keeps is the last gradient.
    optimizer = replace(job.optimizer, keys=job.optimizer.keys | {"weight_decay": 0})
    job = replace(
        job, optimizer=optimizer, trainer=replace(job.trainer, clip_grad_norm=None, num_workers=0)
    )
    with placement.configured():
        alone = _Alone(job, data, placement)
        if alone.size >= stack_below:
            return Probe(alone.size)
        if obstacle := alone.complete():
            return Probe(alone.size, obstacle)
        unrecordable = alone.unrecordable or _mismatch(alone, "recorded", job.seed + 1)
        obstacle = unrecordable and _mismatch(alone, "called", job.seed)
    return Probe(alone.size, obstacle, unrecordable)


class _Alone:
    """What a lone run computes from the first batch of each of its first updates."""

    def __init__(self, job: Job, data: Data, placement: Placement) -> None:
        self.job, self.data, self.placement, self.step = job, data, placement, 0
        self._feed = Feed(job, placement.data(data), 0, placement.device)
        self._model = model = placement.module(build_model(job, data))
        self._task = build_task(job, data, placement)
        self._owners = [self._task, *model.modules()]
        self._generators = list(map(generators_of, self._owners))
        self._python = _python_of(self._owners)
        self._frozen = {p: p._version for p in model.parameters() if not p.requires_grad}
        self.unrecordable = None
        if data.stream or data.train.collate:
            self.unrecordable = "its batches come from a stream or a collate_fn"

        kept: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            kept[tensor.data_ptr()] = tensor.nbytes
            # The tensor itself would make a cycle, and never be freed.
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda kept: kept):
            self._next_loss()
        frozen = sum(p.nbytes for p in self._frozen)
        trained = sum(p.nbytes for p in model.parameters()) - frozen
        self.size = sum(kept.values()) + _COPIES * trained + frozen
        if frozen > 4 * trained:
            self.unrecordable = "it is mostly frozen, and runs of one seed share that work"

    def complete(self) -> str | None:
        """Find a later gradient, and a loss in evaluation. Returns what forbids any stack."""
        # Not the first, which a recording is made from, nor one that counts nothing.
        while not (loss := self._next_loss()).isfinite() and self.step < _MOST_STEPS:
            pass
        loss.backward()
        found = [p.grad for p in self._model.parameters() if p.grad is not None]
        self.gradient = torch.cat([gradient.flatten() for gradient in found])
        with evaluating(self._model):
            self.evaluated = self._loss("evaluation", 0, 0)
        if self._python != _python_of(self._owners):
            self.unrecordable = "calling it changes a Python value"
        if self._generators != list(map(generators_of, self._owners)):
            return "it or its task draws from a generator of its own"
        if any(p._version != version for p, version in self._frozen.items()):
            return "it writes to its frozen weights"
        return None

    def _next_loss(self) -> Tensor:
        self.step += 1
        ((self.batch, *_),) = self._feed.updates(range(self.step, self.step + 1))
        return self._loss("dropout", self.job.seed, self.step, 0, 0)

    def _loss(self, *place: int | str) -> Tensor:
        reseed(*place, device=self.placement.device)
        before = _python_generators()
        with self.placement.autocast():
            count, sums = sums_of(self._task(self._model, self.placement.batch(self.batch)))
        if before != _python_generators():
            self.unrecordable = "it draws random numbers from Python or NumPy"
        return sums["loss"] / count  # type: ignore[no-any-return]


def _mismatch(alone: _Alone, form: Form, other_seed: int) -> str | None:
    """Why the second row of a stack does not compute what the lone run does, if it does not."""
    job, placement, steps = alone.job, alone.placement, range(1, alone.step + 1)
    rates = {slot: {MAIN: GroupRate(0.0, 0.0)} for slot in (0, 1)}
    try:
        with warnings.catch_warnings(action="ignore"):
            members = [replace(job, seed=other_seed), job]
            engine, feed = assemble(form, members, alone.data, placement)
            updates = zip(steps, feed.updates(steps), strict=True)
            engine.advance(Step(number, 1, batches[:1], rates) for number, batches in updates)
            evaluated = engine.evaluate([alone.batch])[1].means("")["loss"]
    except Unstackable as error:
        return str(error)
    except Exception as error:
        reason = first_line(error).partition(". ")[0].partition(": [")[0]
        reason = textwrap.shorten(reason, 120, placeholder="...")
        return f"it does not run under torch.vmap ({reason})"
    states = engine.export(1)["optimizers"][MAIN]["state"].values()
    gradient = torch.cat([next(iter(state.values())).flatten() for state in states])
    tolerance = 0.05 if placement.precision == "bf16" or job.trainer.tf32 else 0.005
    pairs: dict[str, Any]
    pairs = {"gradient": (gradient, alone.gradient), "loss": (evaluated, alone.evaluated)}
    for name, (stacked, lone) in pairs.items():
        if not (stacked - lone).norm() <= tolerance * lone.norm():
            return f"its {name} comes out differently in a stack"
    return None


def _python_of(owners: list[Any]) -> list[Any]:
    """The values that their code can see: attributes, hooks, classes' attributes and globals."""
    modules = [owner for owner in owners if isinstance(owner, nn.Module)]
    hooks = [
        h for m in modules for h in (*m._forward_pre_hooks.values(), *m._forward_hooks.values())
    ]
    code = [each.func if isinstance(each, partial) else each for each in (*owners, *hooks)]
    spaces = dict.fromkeys(
        space
        for each in code
        if not each.__module__.startswith(("torch.", "runner."))
        for space in (type(each), sys.modules.get(each.__module__, type(each)))
    )
    named = [[v for k, v in vars(space).items() if not k.startswith("__")] for space in spaces]
    return list(map(state_of, (*owners, *hooks, *named)))


def _python_generators() -> list[Any]:
    return [random.getstate(), state_of(np.random.get_state(legacy=False))]
