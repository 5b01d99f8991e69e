"""The models of several runs as one: each tensor has a row for each run, and vmap calls it."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.base.metrics import Totals
from runner.base.mutation_check import code_of, state_of
from runner.config.job import Job
from runner.data.splits import Data
from runner.stacking.fast_ops import FastOps
from runner.stacking.optimizer import groups_of
from runner.stacking.recording import Unstackable
from runner.stacking.transformer_encoder import without_nested_tensors
from runner.stacking.update_rules import columns
from runner.training.batch_results import checked_sums
from runner.training.build_parts import build_model, build_task
from runner.training.captured_values import PythonState
from runner.training.devices import Placement

# For each row: the counts, the sums by name, and the predictions and targets if they are asked for.
Scores = tuple[Tensor, dict[str, Tensor], list[Tensor]]


class StackedModel:
    """`rows` is a matrix of the trainable weights, with one run in each row.

    `evaluated` is the same matrix, or under `trainer.ema` its average. `others` are the buffers,
    and any frozen weights that differ between the runs.
    """

    def __init__(
        self, members: Sequence[Job], data: Data, placement: Placement, fast_layers: bool
    ) -> None:
        # vmap asks the user to file an issue for each operation that it runs row by row.
        warnings.filterwarnings("ignore", "There is a performance drop")
        self.placement, self.fast_layers, built, states = placement, fast_layers, {}, []
        first = None
        for seed, job in {job.seed: job for job in members}.items():
            model, task = placement.module(build_model(job, data)), build_task(job, data, placement)
            built[seed] = [*model.parameters(), *model.buffers()]
            states.append(_shared_state(model, task))
            # Building a model may also set a global that the first model reads.
            first = first or PythonState(code_of(model, task))
            if len(built) > 1 and (states[-1] != states[0] or first.changed()):
                raise Unstackable("its seed changes more than its state_dict")
        # The last model and task run for all rows. The model also exports one row at a time.
        self.model, self.task, self.shared_state = model, task, states[-1]
        if len({p.dtype for p in model.parameters() if p.requires_grad}) > 1:
            raise Unstackable("its parameters are of several types")
        hooked = [p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters()]
        if any(hooked) or any(module._backward_hooks for module in model.modules()):
            raise Unstackable("it has gradient hooks")

        trained, others = {}, {}
        for own, *each in zip(built[seed], *(built[job.seed] for job in members), strict=True):
            parameter = isinstance(own, nn.Parameter)
            if parameter and own.requires_grad:
                trained[own] = torch.stack(each).detach().reshape(len(each), -1)
            elif not parameter or not all(t is own or torch.equal(t, own) for t in each):
                others[own] = torch.stack(each).detach()
        by_group = [p for group in groups_of(members[0], model) for p in group.parameters]
        self.rows = torch.cat([trained[own] for own in by_group], dim=1)
        self.averages = members[0].trainer.ema is not None
        self.evaluated = self.rows.clone() if self.averages else self.rows
        self.others, self.shapes = list(others.values()), [own.shape for own in by_group]
        self._own: list[Tensor] = [*by_group, *others]
        self._places = _slots_in_modules(model, self._own)
        self._encoders = [m for m in model.modules() if isinstance(m, nn.TransformerEncoder)]

    def keep(self, rows: list[int]) -> None:
        self.rows, self.others = self.rows[rows], [other[rows] for other in self.others]
        self.evaluated = self.evaluated[rows] if self.averages else self.rows

    def score(
        self, tensors: Sequence[Tensor], batch: Any, batch_per_row: bool, predict: bool = False
    ) -> Scores:
        """Call the task for each row.

        With `batch_per_row`, each row has its own batch and its own random numbers.
        """
        each_row = torch.vmap(
            partial(self._one_row, predict, not batch_per_row),
            in_dims=(0, 0 if batch_per_row else None),
            randomness="different" if batch_per_row else "same",
        )
        with self.placement.autocast(), without_nested_tensors(self._encoders):
            return each_row(list(tensors), batch)

    def _one_row(
        self, predict: bool, one_seed: bool, tensors: Sequence[Tensor], batch: Any
    ) -> tuple[Any, ...]:
        # What torch.func.functional_call does, without walking the model on every call.
        try:
            for table, name, index in self._places:
                table[name] = tensors[index]
            with FastOps(self.fast_layers, one_seed):
                result = self.task(self.model, batch)
            if any(table[name] is not tensors[index] for table, name, index in self._places):
                raise Unstackable("the model replaces its buffers")
        finally:
            for table, name, index in self._places:
                table[name] = self._own[index]
        count, sums = checked_sums(result)
        outputs = [result.predictions, result.targets]
        if not (predict and all(isinstance(each, Tensor) for each in outputs)):
            outputs = []
        return self._scalar(count), {k: self._scalar(v) for k, v in sums.items()}, outputs

    def _scalar(self, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            return torch.full((), value, dtype=torch.float64, device=self.rows.device)
        return (value.reshape(()) if value.ndim else value).to(self.rows.device)

    @property
    def tensors(self) -> list[Tensor]:
        """Those that are evaluated and saved."""
        return [*columns(self.evaluated, self.shapes), *self.others]

    def stacked(self, own: Tensor) -> Tensor:
        """The rows of one of the model's tensors."""
        return dict(zip(self._own, self.tensors, strict=True))[own]

    def trained(self, row: int) -> list[Tensor]:
        """Views of the weights that a row trains, in the order of the model's parameters."""
        views = dict(zip(self._own, columns(self.rows[row], self.shapes), strict=False))
        return [views[own] for own in self.model.parameters() if own in views]

    def row_to_model(self, row: int) -> None:
        for own, stacked in zip(self._own, self.tensors, strict=True):
            # Through `data`, so that frozen weights do not count as written to.
            own.data.copy_(stacked[row])

    def model_to_row(self, row: int) -> None:
        for own, stacked in zip(self._own, self.tensors, strict=True):
            stacked[row].copy_(own.detach())


def row_totals(count: Tensor, sums: Mapping[str, Tensor]) -> Totals:
    """What `score` returned, as totals in which an empty batch counts nothing."""
    empty = count == 0
    return Totals(
        count.detach().double(),
        {k: v.detach().double().masked_fill(empty, 0) for k, v in sums.items()},
    )


def _shared_state(model: nn.Module, task: Any) -> list[Any]:
    """What must be equal for all seeds, since one model object runs for all rows."""
    held = [*model.named_parameters(), *model.named_buffers()]
    own = [*task.parameters(), *task.buffers()] if isinstance(task, nn.Module) else []
    return [
        [(name, tensor.shape, tensor.requires_grad) for name, tensor in held],
        [(type(owner).__name__, state_of(owner)) for owner in (*code_of(model, task), own)],
    ]


def _slots_in_modules(
    model: nn.Module, tensors: Sequence[Tensor]
) -> list[tuple[dict[str, Any], str, int]]:
    """Where the modules hold these tensors: (`_parameters` or `_buffers`, name, tensor's index)."""
    index = {id(tensor): position for position, tensor in enumerate(tensors)}
    return [
        (table, name, index[id(value)])
        for module in model.modules()
        for table in (module._parameters, module._buffers)
        for name, value in table.items()
        if id(value) in index
    ]
