"""Replaying the evaluation of a batch, most of whose time a small model spends in Python."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from runner.stacking.model import Scores, StackedModel
from runner.stacking.recording import KernelRecorder, layout_of
from runner.stacking.replay import bind_kernels

_Program = Callable[[Sequence[Tensor]], Scores]


class EvaluationReplays:
    """For a stack whose update is recorded, so that its Python is known to keep no state."""

    def __init__(self, stack: StackedModel, predict: bool) -> None:
        self._score = partial(stack.score, predict=predict)
        # By how their inputs are nested, named and laid out.
        self._programs: dict[Any, _Program | None] = {}

    def score(self, tensors: Sequence[Tensor], batch: Any) -> Scores | None:
        """As `StackedModel.score` with one batch for all rows. None if a replay could differ."""
        inputs, nesting = tree_flatten((tensors, batch))
        layouts = tuple(layout_of(each) if isinstance(each, Tensor) else None for each in inputs)
        if (kind := (str(nesting), layouts)) not in self._programs:
            self._programs[kind] = self._record(tensors, batch)
        program = self._programs[kind]
        return program(inputs) if program else None

    def _record(self, tensors: Sequence[Tensor], batch: Any) -> _Program | None:
        try:
            # Copies, since a model may write to its buffers.
            tensors, batch = tree_map(Tensor.clone, (tensors, batch))
            # Given a batch for each row, vmap raises if Python reads any of its values.
            for_each_row = tree_map(lambda each: each.expand(len(tensors[0]), *each.shape), batch)
            self._score(tensors, for_each_row, batch_per_row=True)
            with KernelRecorder(tree_leaves((tensors, batch))) as recorder:
                outputs, structure = tree_flatten(self._score(tensors, batch, batch_per_row=False))
        except Exception:
            return None
        if (recording := recorder.finish(outputs)).draws:
            return None
        kernels = partial(bind_kernels(recording.program), *recording.constants)
        return lambda inputs: tree_unflatten(kernels(*inputs), structure)
