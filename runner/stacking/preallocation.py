"""Giving a recording's results fixed places in a CPU's memory, since their shapes never change.

Then their views, which are half of a small model's operations, are made once and not in every
update. And an elementwise kernel can write over an input that nothing reads again.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage, fx
from torch.utils._pytree import tree_leaves

from runner.stacking.recording import Recording, aten, layout_of

# Beyond these bytes, results are allocated in each update. Kernels that large gain little.
_MOST_BYTES = 64 * 2**20
# MKL has other kernels for these. torch names the CPU from 2.11 on.
_IS_AMD = "AMD" in str(getattr(torch.cpu, "get_capabilities", dict)())
_ALLOCATIONS = {aten.new_empty.default, aten.empty.memory_format, aten.empty_like.default}


def preallocate(
    recording: Recording, fixed: Sequence[Tensor]
) -> tuple[fx.GraphModule, Sequence[Any]]:
    """Returns an equal program, and what it takes in place of `fixed`, the first inputs."""
    survey = _Survey(recording)
    if survey.opaque:
        return recording.program, fixed
    nodes, memory = list(recording.program.graph.nodes), _Memory(survey)
    # The values that are the same tensors in every update.
    known: dict[fx.Node, Any] = dict(zip(nodes, fixed, strict=False))
    outs: dict[fx.Node, tuple[Callable[..., Any], str]] = {}
    for node in nodes:
        if node in survey.views and all(each in known for each in node.all_input_nodes):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*args, **kwargs)
        elif node in survey.in_place and node.args[0] in known:
            known[node] = known[node.args[0]]
        elif node.target in _ALLOCATIONS and (place := memory.place(node)) is not None:
            known[node] = place
        elif (into := _with_out(node, survey)) and (place := memory.place(node)) is not None:
            known[node], outs[node] = place, into
        memory.release_after(node)

    graph = fx.Graph()
    values = {node: graph.placeholder(f"place{index}") for index, node in enumerate(known)}
    for node in nodes:
        if node not in known or node in survey.in_place or node in outs:
            call = graph.node_copy(node, values.__getitem__)
            values.setdefault(node, call)
            if node in outs:
                call.target, name = outs[node]
                call.update_kwarg(name, values[node])
    return fx.GraphModule({}, graph), list(known.values())


class _Survey(fx.Interpreter):
    """Runs a recording once, to see which results share memory and how each is laid out."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording.program)
        # For each node, those that allocated the memory of its result.
        self.owners: dict[fx.Node, set[fx.Node]] = {}
        self.layouts: dict[fx.Node, tuple[Any, ...]] = {}
        self.bytes: dict[fx.Node, int] = {}
        self.views: set[fx.Node] = set()
        self.in_place: set[fx.Node] = set()
        # Whether tensors may share memory in ways that this cannot see.
        self.opaque = False
        self._owner_of: dict[int, fx.Node] = {}
        # Not `run`, whose progress bar starts a thread, after which a fork is unsafe.
        self.args_iter = iter(recording.inputs)
        for node in self.graph.nodes:
            self.env[node] = self.run_node(node)
            for unused in self.user_to_last_uses.get(node, ()):
                del self.env[unused]

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        tensors = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        self.opaque |= torch.Tag.inplace_view in _tags(n)
        self.opaque |= any(t.layout != torch.strided or t._is_zerotensor() for t in tensors)
        if self.opaque:
            return result
        read = {owner for each in n.all_input_nodes for owner in self.owners[each]}
        storages = [tensor.untyped_storage() for tensor in tensors]
        held = tree_leaves(self.fetch_args_kwargs_from_env(n))
        shared = {each.untyped_storage()._cdata for each in held if isinstance(each, Tensor)}
        self._owner_of |= {each._cdata: n for each in storages if each._cdata not in shared}
        self.owners[n] = {self._owner_of[each._cdata] for each in storages}
        writes = hasattr(n.target, "_schema") and n.target._schema.is_mutable
        if writes and isinstance(n.args[0], fx.Node) and result is self.env[n.args[0]]:
            self.in_place.add(n)
        elif n.op == "call_function" and not writes and tensors and self.owners[n] <= read:
            self.views.add(n)
        if isinstance(result, Tensor):
            self.layouts[n], self.bytes[n] = layout_of(result), storages[0].nbytes()
        return result


class _Memory:
    """Hands out places, and takes each back after the last kernel that uses it."""

    def __init__(self, survey: _Survey) -> None:
        self._survey, self._room = survey, _MOST_BYTES
        self._last_use = {owner: node for node in survey.owners for owner in self._used_by(node)}
        self._taken: dict[fx.Node, UntypedStorage] = {}
        self._free: list[UntypedStorage] = []

    def _used_by(self, node: fx.Node) -> list[fx.Node]:
        return sorted({o for n in (node, *node.all_input_nodes) for o in self._survey.owners[n]})

    def place(self, node: fx.Node) -> Tensor | None:
        # The caller keeps the outputs of several updates.
        if node not in self._last_use or self._last_use[node].op == "output":
            return None
        storage = self._overwritten(node) or self._storage(self._survey.bytes[node])
        if storage is None:
            return None
        self._taken[node] = storage
        shape, strides, offset, dtype, _ = self._survey.layouts[node]
        return torch.empty(0, dtype=dtype).set_(storage, offset, shape, strides)

    def _overwritten(self, node: fx.Node) -> UntypedStorage | None:
        """The memory of an elementwise kernel's first input, if its result can go there."""
        survey, first = self._survey, node.args[0]
        if torch.Tag.pointwise not in _tags(node) or not isinstance(first, fx.Node):
            return None
        (owner,) = survey.owners[first]
        sharing = [each for each in node.all_input_nodes if owner in survey.owners[each]]
        alike = all(survey.layouts[each] == survey.layouts[node] for each in sharing)
        return self._taken.pop(owner, None) if alike and self._last_use[owner] is node else None

    def _storage(self, size: int) -> UntypedStorage | None:
        # The one that was freed last is the likeliest to be in the cache.
        for index, storage in reversed(list(enumerate(self._free))):
            if size <= storage.nbytes() <= 2 * size:
                return self._free.pop(index)
        if size > self._room:
            return None
        self._room -= size
        return UntypedStorage(size)

    def release_after(self, node: fx.Node) -> None:
        ended = [owner for owner in self._used_by(node) if self._last_use[owner] is node]
        self._free += [self._taken.pop(owner) for owner in ended if owner in self._taken]


def _tags(node: fx.Node) -> Sequence[torch.Tag]:
    return getattr(node.target, "tags", ())


def _with_out(node: fx.Node, survey: _Survey) -> tuple[Callable[..., Any], str] | None:
    """A kernel that writes the node's result to a given tensor, and the name of that argument."""
    if node.target is aten.relu.default:
        return _relu, "out"
    if node.target is aten.bmm.default:
        inputs = node.all_input_nodes
        (_, height, inner), strides = survey.layouts[inputs[0]][0], survey.layouts[inputs[-1]][1]
        # As in the weight gradient of a narrow convolution. With AVX-512, MKL takes up to five
        # times as long for this as for its transpose.
        if height < 32 and inner >= 256 and strides[1] == 1 and not _IS_AMD:
            return _bmm_transposed, "out"
    return _out_variant(node.target) if node in survey.layouts else None


def _relu(x: Tensor, out: Tensor) -> None:
    torch.clamp_min(x, 0, out=out)


def _bmm_transposed(a: Tensor, b: Tensor, out: Tensor) -> None:
    out.copy_(b.mT.bmm(a.mT).mT)


@cache
def _out_variant(op: Any) -> tuple[Any, str] | None:
    """Only one with a kernel of its own. Torch makes the others from the operation and a copy."""

    def described(arguments: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in arguments]

    if not hasattr(op, "_schema") or op._schema.is_mutable:
        return None
    for other in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        arguments = other._schema.arguments
        takes_out = arguments and arguments[-1].is_out
        if takes_out and described(arguments[:-1]) == described(op._schema.arguments):
            native = other.has_kernel_for_dispatch_key(torch.DispatchKey.CPU)
            return (other, arguments[-1].name) if native else None
    return None
