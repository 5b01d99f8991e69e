"""Trying a model on a few batches, to find its memory use and how it can be stacked."""

import textwrap
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from runner.base.errors import first_line, refusing_exit
from runner.base.mutation_check import code_of, generators_of
from runner.base.seeding import reseed
from runner.config.job import Job
from runner.data.batch_loader import BatchLoader
from runner.data.splits import Data
from runner.schedules.group_schedules import MAIN, GroupRate
from runner.schema.parts import read_part
from runner.stacking.engine import StackedEngine, build_stack
from runner.stacking.kept_recordings import KeptRecordings
from runner.stacking.recording import Unstackable
from runner.store.sweep_manifest import Form, Unit
from runner.training.batch_results import checked_sums, evaluating
from runner.training.build_parts import build_model, build_task
from runner.training.captured_values import PythonState, changes_undone
from runner.training.devices import Placement
from runner.training.engine import Step

# The weights, their gradient, two moments, and their average or a copy for a checkpoint.
_COPIES = 5
_MAX_STEPS = 20
# Relative tolerances for a value, and for a gradient, which jumps where rounding flips a ReLU.
_TOLERANCES = {"fp64": (1e-10, 1e-10), "fp32": (2e-5, 0.005)}


@dataclass(frozen=True)
class Probe:
    # The bytes of one run: its weights, optimizer state and saved activations.
    size: int
    # Why it cannot be stacked at all, if that was asked and it cannot.
    obstacle: str | None = None
    # Why its update cannot be recorded, which a stack of several seeds needs.
    unrecordable: str | None = None
    fast_layers: bool = False
    # Whether it has any of those that have a faster form.
    has_convolutions: bool = False
    # The share of its weights that are in convolutions of any kind.
    convolution_share: float = 0.0
    # Whether its results may depend on how often it has been called.
    stateful: bool = False


@refusing_exit()
def probe(job: Job, data: Data, placement: Placement, stack_below: float) -> Probe:
    """Measure a run. If it is under `stack_below` bytes, compare each form of stack with it."""
    with placement.configured():
        with ExitStack() as cleanup:
            alone = _LoneRun(job, data, placement, cleanup)
            if alone.size >= stack_below:
                return Probe(alone.size)
            if obstacle := alone.finish():
                return Probe(alone.size, obstacle)
        # Take the fastest form that matches. If a form fails both ways, the failure without the
        # fast layers gives the clearer reason.
        reasons = {"recorded": alone.unrecordable}
        forms: list[Form] = ["called"] if alone.unrecordable else ["recorded", "called"]
        for form in forms:
            for fast_layers in (True, False):
                reasons[form] = _mismatch(alone, Unit([], True, form, fast_layers))
                if not reasons[form]:
                    traits = alone.has_convolutions, alone.convolution_share, alone.stateful
                    return Probe(alone.size, None, reasons["recorded"], fast_layers, *traits)
    return Probe(alone.size, reasons["called"])


def build_checked_stack(
    unit: Unit, kept: KeptRecordings, members: Sequence[Job], data: Data, placement: Placement
) -> tuple[StackedEngine, BatchLoader]:
    """`build_stack`, but on a GPU first compare such a stack with a lone run there.

    The plan may come from a probe on another GPU, or on the CPU of a cluster's login node.
    """
    if placement.is_async:
        with ExitStack() as cleanup:
            alone = _LoneRun(members[0], data, placement, cleanup)
            obstacle = alone.finish()
        uncompiled = replace(unit, form="recorded") if unit.form == "compiled" else unit
        if reason := obstacle or _mismatch(alone, uncompiled):
            raise Unstackable(f"on {placement.name}, {reason}")
        del alone
    return build_stack(unit, members, data, placement, kept)


class _LoneRun:
    """What a lone run computes from the first batch of each of its first updates."""

    def __init__(self, job: Job, data: Data, placement: Placement, cleanup: ExitStack) -> None:
        # With no rate, momentum, decay or clipping, SGD's state is the last gradient.
        optimizer = read_part("optimizer", {"_target_": "runner.optim.sgd"})
        trainer = replace(job.trainer, clip_grad_norm=None, num_workers=0, ema=None)
        job = replace(job, optimizer=optimizer, trainer=trainer, param_groups={}, layer_decay=None)
        self.job, self.data, self.placement, self.step = job, data, placement, 0
        self._loader = BatchLoader(job, placement.data(data), 0, placement.device)
        self._model = model = placement.module(build_model(job, data))
        self._task = build_task(job, data, placement)
        self._owners = code_of(model, self._task)
        cleanup.enter_context(changes_undone(self._owners))
        self._generators = list(map(generators_of, self._owners))
        self._python = PythonState(self._owners)
        self._frozen = {p: p._version for p in model.parameters() if not p.requires_grad}
        convolutions = nn.ModuleList(m for m in model.modules() if isinstance(m, _ConvNd))
        self.has_convolutions = any(isinstance(m, nn.Conv1d | nn.Conv2d) for m in convolutions)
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
        convolved = sum(p.nbytes for p in convolutions.parameters())
        self.convolution_share = convolved / max(1, trained + frozen)
        self.size = sum(kept.values()) + _COPIES * trained + frozen
        if frozen > 4 * trained:
            self.unrecordable = "it is mostly frozen, and runs of one seed share that work"

    def finish(self) -> str | None:
        """Compute a gradient and an evaluation to compare with. Returns what forbids any stack."""
        # Skip the first batch, which a recording is made from, and any that counts no item.
        while not (loss := self._next_loss()).isfinite() and self.step < _MAX_STEPS:
            pass
        loss.backward()
        with evaluating(self._model):
            self.expected = {
                "gradient": [p.grad for p in self._model.parameters() if p.grad is not None],
                "loss": [loss, self._loss("evaluation", 0, 0)],
                "state": list(self._model.buffers()),
            }
        self.stateful = self._python.changed()
        if self.stateful:
            self.unrecordable = "calling it changes a Python value"
        if self._generators != list(map(generators_of, self._owners)):
            return "it or its task draws from a generator of its own"
        if any(p._version != version for p, version in self._frozen.items()):
            return "it writes to its frozen weights"
        return None

    def _next_loss(self) -> Tensor:
        self.step += 1
        ((self.batch, *_),) = self._loader.updates(range(self.step, self.step + 1))
        return self._loss("dropout", self.job.seed, self.step, 0, 0)

    def _loss(self, *place: int | str) -> Tensor:
        reseed(*place, device=self.placement.device)
        with self.placement.autocast():
            count, sums = checked_sums(self._task(self._model, self.placement.batch(self.batch)))
        return sums["loss"] / count  # type: ignore[no-any-return]


def _mismatch(alone: _LoneRun, unit: Unit) -> str | None:
    """How the first row of such a stack differs from the lone run, or None if it does not."""
    job, placement, steps = alone.job, alone.placement, range(1, alone.step + 1)
    rates = {slot: {MAIN: GroupRate(0.0, 0.0)} for slot in (0, 1)}
    # The last member's model object runs for both rows, so row 0 tests the other seed.
    members = [job, job if unit.form == "called" else replace(job, seed=job.seed + 1)]
    try:
        with warnings.catch_warnings(action="ignore"), ExitStack() as cleanup:
            engine, loader = build_stack(unit, members, alone.data, placement)
            cleanup.enter_context(changes_undone(code_of(engine.model, engine.task)))
            updates = zip(steps, loader.updates(steps), strict=True)
            made = engine.advance(Step(n, 1, batches[:1], rates) for n, batches in updates)
            totals = made[0][-1].totals, engine.evaluate([alone.batch], [0])[0]
    except Unstackable as error:
        return str(error)
    except Exception as error:
        reason = first_line(error).partition(". ")[0].partition(": [")[0]
        what = "does not run under torch.vmap" if unit.form == "called" else "cannot be recorded"
        return f"it {what} ({textwrap.shorten(reason, 120, placeholder='...')})"
    states = engine.export(0)["optimizers"][MAIN]["state"].values()
    found = {
        "gradient": [state["momentum_buffer"] for state in states],
        "loss": [torch.tensor(each.means("")["loss"], dtype=torch.float64) for each in totals],
        "state": list(engine.model.buffers()),
    }
    precision = "tf32" if job.trainer.tf32 else placement.precision
    of_values, of_gradients = _TOLERANCES.get(precision, (0.05, 0.05))
    for name, tensors in found.items():
        stacked, lone = _flattened(tensors), _flattened(alone.expected[name])
        tolerance = (of_gradients if name == "gradient" else of_values) * lone.norm()
        if stacked.shape != lone.shape or not (stacked - lone).norm() <= tolerance:
            return f"its {name} comes out differently in a stack"
    return None


def _flattened(tensors: Sequence[Tensor]) -> Tensor:
    """All values in one vector. An infinity, as in an attention mask, counts as 0."""
    flat = [tensor.detach().to_dense().flatten().cpu().double() for tensor in tensors]
    return torch.cat([torch.zeros(0), *flat]).nan_to_num(torch.nan, 0, 0)
