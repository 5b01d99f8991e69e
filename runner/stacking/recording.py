"""Recording the kernels that a function runs, so that they can be replayed without its Python.

The recording is made below vmap and autograd, so it holds the backward pass too. torch's make_fx
does the same, but takes seconds to import, and cannot give each row its own randomness.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from runner.base.errors import RunnerError

aten = torch.ops.aten
# Random draws that depend on no tensor's values, only on a tensor's shape or on a size.
_DRAWN_LIKE = {
    *(aten.bernoulli.p, aten.bernoulli_.float, aten.uniform_.default, aten.normal_.default),
    *(aten.rand_like.default, aten.randn_like.default, aten.native_dropout.default),
}
_DRAWN_BY_SIZE = {aten.rand.default, aten.randn.default}


class Unstackable(RunnerError):
    """The model or task does something that works only for one run at a time."""


@dataclass(frozen=True)
class RandomDraw:
    """One row's random values, from the global generator, as a lone run would draw them."""

    # The batch of the update that it belongs to.
    batch: int
    make: Callable[[], Tensor]


@dataclass(frozen=True)
class Recording:
    # Takes the constants, the function's tensors, and then each draw with a row for each run.
    program: fx.GraphModule
    # The tensors that it was recorded with, in that order.
    inputs: list[Tensor]
    constants: list[Tensor]
    draws: list[RandomDraw]
    # The devices of its kernels' results.
    devices: set[torch.device]


class KernelRecorder(TorchDispatchMode):
    """Records what runs in its `with` block. Tensors other than `inputs` become constants."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._batch = 0
        self._graph = fx.Graph()
        self._nodes = WeakTensorKeyDictionary()
        self._draws: list[RandomDraw] = []
        self._devices: set[torch.device] = set()
        self._inputs: list[tuple[Tensor, fx.Node]] = []
        self._constants: list[tuple[Tensor, fx.Node]] = []
        for tensor in inputs:
            self._add(tensor, self._inputs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first kernel would import the compiler.
        return False

    def begin(self, batch: int) -> None:
        self._batch = batch

    def finish(self, outputs: Sequence[Tensor]) -> Recording:
        self._graph.output([self._node(tensor) for tensor in outputs])
        for _, node in reversed(given := [*self._constants, *self._inputs]):
            if (first := next(iter(self._graph.nodes))) is not node:
                first.prepend(node)
        program, inputs = fx.GraphModule({}, self._graph), [tensor for tensor, _ in given]
        constants = inputs[: len(self._constants)]
        return Recording(program, inputs, constants, self._draws, self._devices)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in _DRAWN_LIKE or op in _DRAWN_BY_SIZE:
            return self._record_draw(op, args, kwargs)
        if torch.Tag.data_dependent_output in op.tags:
            raise Unstackable("it reads a tensor's values in Python")
        before = _random_states(args) if torch.Tag.nondeterministic_seeded in op.tags else None
        result = self._call(op, *args, **kwargs)
        # Attention has the tag even where it draws nothing.
        if before and not all(map(torch.equal, before, _random_states(args))):
            raise Unstackable(f"it draws random numbers through {op.overloadpacket.__name__}")
        return result

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        if op is aten.lift_fresh.default:
            # A new `torch.tensor(...)`, which may be written to afterwards.
            op = aten.clone.default
        given = tree_map_only(Tensor, self._node, (args, kwargs))
        result = op(*args, **kwargs)
        if op.is_view and isinstance(result, Tensor) and layout_of(result) == layout_of(args[0]):
            self._nodes[result] = self._nodes[args[0]]
            return result
        node = self._graph.call_function(op, *given)
        if isinstance(result, Tensor):
            self._nodes[result] = node
            self._devices.add(result.device)
        for index, part in enumerate(result if isinstance(result, list | tuple) else ()):
            if isinstance(part, Tensor):
                self._nodes[part] = self._graph.call_function(operator.getitem, (node, index))
        return result

    def _record_draw(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Turn a random draw into an input of the recording, so that each row can have its own."""
        first, *rest = args
        if kwargs.get("generator"):
            raise Unstackable("it draws from a generator of its own")
        rows, *shape = first if op in _DRAWN_BY_SIZE else first.shape
        like = None if op in _DRAWN_BY_SIZE else first.new_empty(())

        def make() -> Tensor:
            drawn = op(shape if like is None else like.new_empty(shape), *rest, **kwargs)
            return drawn[1] if op is aten.native_dropout.default else drawn  # type: ignore[no-any-return]

        self._draws.append(RandomDraw(self._batch, make))
        noise = self._add(torch.stack([make()] * rows), self._inputs)
        if op is aten.native_dropout.default:
            # This kernel masks a tensor and scales the rest, which is dropout with a given mask.
            scale = 1 / (1 - rest[0])
            return self._call(aten.native_dropout_backward.default, first, noise, scale), noise
        return self._call(aten.copy_.default, first, noise) if op._schema.is_mutable else noise

    def _add(self, tensor: Tensor, kind: list[tuple[Tensor, fx.Node]]) -> Tensor:
        self._nodes[tensor] = self._graph.placeholder(f"input{len(self._graph.nodes)}")
        kind.append((tensor, self._nodes[tensor]))
        return tensor

    def _node(self, tensor: Tensor) -> Any:
        return self._nodes[tensor if tensor in self._nodes else self._add(tensor, self._constants)]


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.is_conj()


def _random_states(args: Any) -> list[Tensor]:
    gpus = {each.device for each in tree_leaves(args) if isinstance(each, Tensor) and each.is_cuda}
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
