"""The stacked engine: several runs of one model as one batched computation, through vmap."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.base.errors import RunnerError
from runner.base.metrics import Totals
from runner.base.seeding import reseed
from runner.config.job import Job
from runner.data.splits import Data
from runner.records.history import Row
from runner.schedules.bundle import MAIN
from runner.stacking.convolutions import use_matrix_products
from runner.stacking.rows import RowOptimizer
from runner.training.assembly import build_model, build_task
from runner.training.devices import Placement
from runner.training.engine import Outcome, Step
from runner.training.processes import Processes
from runner.training.scoring import evaluating, sums_of
from runner.training.tally import Tally
from runner.training.weights import Weights


class Unstackable(RunnerError):
    """Something that these runs do only works for one at a time."""


class StackedEngine:
    """A slot is a row of one matrix of weights. Rows never mix, so one may diverge alone."""

    longest_block = 1

    def __init__(self, members: Sequence[Job], data: Data, placement: Placement) -> None:
        first, width = members[0], len(members)
        # vmap asks the user to file an issue for each operation that it runs row by row.
        warnings.filterwarnings("ignore", "There is a performance drop")
        self._job, self._placement = first, placement
        # It lends its code to the stack, and its state_dict to one slot at a time.
        self.model = model = placement.module(build_model(first, data))
        self.task = build_task(first, data, placement)
        self._weights = Weights(model, first.trainer.save == "trainable")
        if placement.device.type == "cpu":
            use_matrix_products(model)

        self._own = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if len({parameter.dtype for parameter in self._own}) > 1:
            raise Unstackable("its parameters are of several types")
        hooked = [p._backward_hooks or p._post_accumulate_grad_hooks for p in self._own]
        if any(hooked) or any(module._backward_hooks for module in model.modules()):
            raise Unstackable("it has gradient hooks")
        self._rows = torch.cat([p.detach().flatten() for p in self._own]).repeat(width, 1)
        self._optimizer = RowOptimizer(self._rows, [p.shape for p in self._own], members)
        self._leaves = [view.requires_grad_() for view in self._optimizer.views(self._rows)]
        buffers = list(model.buffers())
        self._stacked = [*self._leaves, *(b.expand(width, *b.shape).clone() for b in buffers)]
        self._own += buffers  # type: ignore[arg-type]
        self._places = _places(model, self._own)

        clips = [member.trainer.clip_grad_norm for member in members]
        limits = self._rows.new_tensor([clip or torch.inf for clip in clips])
        self._clip = limits if any(clips) else None

    def advance(self, block: Iterable[Step]) -> dict[int, list[Outcome]]:
        """As training/update.py, for every row at once."""
        outcomes: dict[int, list[Outcome]] = defaultdict(list)
        for step in block:
            totals, gradient = self.gradient(step.batches, step.number)
            rates = {slot: own[MAIN] for slot, own in step.rates.items()}
            norms = [0.0] * len(self._rows)
            if gradient is not None:
                norm = torch.linalg.vector_norm(gradient, dim=1)
                if self._clip is not None:
                    gradient.mul_((self._clip / (norm + 1e-6)).clamp_(max=1)[:, None])
                self._optimizer.step(gradient, rates)
                norms = norm.tolist()
            for slot, rate in rates.items():
                outcomes[slot].append(Outcome({"lr": rate.lr}, totals[slot], norms[slot]))
        return outcomes

    def gradient(self, batches: Sequence[Any], step: int) -> tuple[list[Totals], Tensor | None]:
        """Each row's totals, and the gradient of its mean loss. None if nothing was counted."""
        totals = [Totals() for _ in self._rows]
        gradient = None
        for index, batch in enumerate(batches):
            reseed("dropout", self._job.seed, step, index, 0, device=self._placement.device)
            before = totals[0].count
            loss = self._score(batch, totals)
            if loss is None:
                continue
            count = totals[0].count
            parts = torch.autograd.grad(
                loss, self._leaves, torch.full_like(loss, 1 / count), allow_unused=True
            )
            if any(part is None for part in parts):
                raise Unstackable("some of its parameters get no gradient")
            new = torch.cat([part.reshape(len(loss), -1) for part in parts], dim=1)
            # A running mean, as in the eager engine.
            gradient = new if gradient is None else new.add_(gradient, alpha=before / count)
        return totals, gradient

    def _score(
        self, batch: Any, totals: list[Totals], tallies: Sequence[Tally] = ()
    ) -> Tensor | None:
        """Add a batch to each row's totals. Returns the rows' losses, if it counted anything."""
        call = partial(self._one_row, self._placement.batch(batch), bool(tallies))
        with self._placement.autocast():
            count, sums, offered = torch.vmap(call, randomness="same")(*self._stacked)
        for slot, tally in enumerate(tallies):
            tally.add(*[rows[slot] for rows in offered] or (None, None))
        counts = count.tolist()
        if len(set(counts)) > 1:
            raise Unstackable("the task's count depends on the weights")
        for name, values in sums.items():
            for row, value in zip(totals, values.tolist(), strict=True):
                row.sums[name] = row.sums.get(name, 0.0) + (value if counts[0] else 0.0)
        for row in totals:
            row.count += counts[0]
        return sums["loss"] if counts[0] else None

    def _one_row(self, batch: Any, predict: bool, *tensors: Tensor) -> tuple[Any, ...]:
        # What torch.func.functional_call does, without walking the model on every call.
        try:
            for table, name, index in self._places:
                table[name] = tensors[index]
            result = self.task(self.model, batch)
            if any(table[name] is not tensors[index] for table, name, index in self._places):
                raise Unstackable("the model replaces its buffers")
        finally:
            for table, name, index in self._places:
                table[name] = self._own[index]
        count, sums = sums_of(result)
        offered = [result.predictions, result.targets]
        offered *= predict and all(isinstance(each, Tensor) for each in offered)
        return _scalar(count), {name: _scalar(value) for name, value in sums.items()}, offered

    def end_epoch(self, row: Row) -> Mapping[str, float]:
        return {}

    def evaluate(self, batches: Iterable[Any]) -> list[Totals]:
        totals, tallies = [Totals() for _ in self._rows], [Tally(self._job) for _ in self._rows]
        with evaluating(self.model):
            for index, batch in enumerate(batches):
                reseed("evaluation", index, 0, device=self._placement.device)
                self._score(batch, totals, tallies if self._job.metrics else ())
        return [tally.beside(own, Processes()) for tally, own in zip(tallies, totals, strict=True)]

    def weights(self, slot: int) -> dict[str, Any]:
        for own, stacked in zip(self._own, self._stacked, strict=True):
            own.detach().copy_(stacked[slot].detach())
        return self._weights.export()

    def export(self, slot: int) -> dict[str, Any]:
        return {
            "model": self.weights(slot),
            "training_weights": [],
            "optimizers": {MAIN: self._optimizer.export(slot)},
            "scaler": {},
            "callbacks": {},
        }

    def adopt(self, slot: int, weights: dict[str, Any]) -> None:
        self._weights.load(weights)
        for own, stacked in zip(self._own, self._stacked, strict=True):
            stacked.detach()[slot].copy_(own.detach())

    def load(self, slot: int, state: Mapping[str, Any]) -> None:
        self.adopt(slot, state["model"])
        self._optimizer.load(slot, state["optimizers"][MAIN])


def _places(model: nn.Module, tensors: Sequence[Tensor]) -> list[tuple[dict[str, Any], str, int]]:
    """Every table, and name in it, under which the model holds one of these tensors."""
    index = {id(tensor): position for position, tensor in enumerate(tensors)}
    return [
        (table, name, index[id(value)])
        for module in model.modules()
        for table in (module._parameters, module._buffers)
        for name, value in table.items()
        if id(value) in index
    ]


def _scalar(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.tensor(value, dtype=torch.float64)
    return value.reshape(()) if value.ndim else value
