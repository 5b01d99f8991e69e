"""`trainer.parallel=fsdp`: each process keeps a shard of every weight, under `fully_shard`.

A block's weights are gathered while it runs. So every process must run the same blocks in the same
order, and as often. Otherwise torch would hang, or mix up two blocks of one size. This module
checks that they do. A process that has no batch runs rank 0's, and discards the result.
"""

import gc
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from runner.base.errors import ConfigError, first_line
from runner.base.metrics import Totals
from runner.training.checkpoint import files, shards
from runner.training.devices import map_tensors
from runner.training.distributed.strategy import (
    CallWrapper,
    Pass,
    Score,
    Scored,
    Strategy,
    has_items,
    keep_dense,
)
from runner.training.distributed.torchrun import TorchrunProcesses

T = TypeVar("T")

_NO_BATCH = object()


class FSDP(Strategy):
    """Gradients are averaged after each batch: `no_sync` would keep them whole in each process."""

    processes: TorchrunProcesses

    def __init__(
        self, model: nn.Module, processes: TorchrunProcesses, device: torch.device
    ) -> None:
        super().__init__(processes)
        if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            raise ConfigError(
                f"trainer.parallel=fsdp needs a newer torch than {torch.__version__}.",
                "Install torch 2.13, or use trainer.parallel=ddp.",
            )
        # An earlier run's sharded model is held by cycles.
        gc.collect()
        self._mesh = DeviceMesh.from_group(processes.group(device), device.type)
        self._files = processes.group(torch.device("cpu"))
        processes.in_collective = True
        self._model, self._root, blocks = model, CallWrapper(model), dict(_blocks(model))
        try:
            for block in (*blocks.values(), self._root):
                fully_shard(block, mesh=self._mesh, reshard_after_forward=True)
        except (ValueError, NotImplementedError) as error:
            problem = f"trainer.parallel=fsdp cannot shard the model: {first_line(error)}"
            raise ConfigError(problem, "Change that, or use trainer.parallel=ddp.") from None
        self._root.set_reduce_scatter_unused_params(True)  # type: ignore[operator]
        self._parameters = list(model.parameters())
        # Whether this batch's gradient counts, and the parameters that have got one that does.
        self._batch_counts, self._used = True, set[int]()
        # The `_version` of each gathered weight, and whether this batch has written to one.
        self._versions: dict[Tensor, int] = {}
        self._written: Any = False
        numbers = {parameter: number for number, parameter in enumerate(self._parameters)}
        for name, block in {**blocks, "the model": self._root}.items():
            own = [numbers[parameter] for parameter in block.parameters()]
            # Around torch's own hooks, which gather the weights and let them go.
            block.register_forward_pre_hook(
                partial(self._require_same_path, f"enters {name}"), prepend=True
            )
            block.register_forward_pre_hook(partial(self._before_block, own))
            block.register_forward_hook(partial(self._after_block, name, own), prepend=True)

    def passes(self, batches: Sequence[Any], score: Score) -> Iterator[Pass]:
        totals, self._used = Totals(), set()
        for index, (batch, own) in enumerate(self._pad_batches(batches)):
            loss_sum, (_, scores) = self._score(partial(score, index, batch))
            if own:
                totals.add(scores)
            self._batch_counts, whole = own and has_items(scores), self.processes.total(totals)
            yield Pass(loss_sum, whole.count / self.processes.size, whole)
        # torch gave zeros to those that no process used, and an optimizer would decay them.
        used = set.union(*self.processes.all_gather(self._used))
        for number, parameter in enumerate(self._parameters):
            if number not in used:
                parameter.grad = None

    def evaluations(self, batches: Iterable[Any], score: Score) -> Iterator[Scored]:
        for index, (batch, own) in enumerate(self._pad_batches(batches)):
            _, scored = self._score(partial(score, index, batch))
            if own:
                yield scored

    def call(self, work: Callable[[], T]) -> T:
        return self._root(work)  # type: ignore[no-any-return]

    def gradients(self, parameters: Sequence[nn.Parameter]) -> list[Tensor]:
        with torch.no_grad():
            return [g.to_local() for g in super().gradients(parameters)]  # type: ignore[attr-defined]

    def norm(self, gradients: list[Tensor]) -> Tensor:
        own = super().norm(gradients)
        return own.new_tensor(math.hypot(*self.processes.all_gather(own.item())))

    def nonzero_share(self, gradients: list[Tensor]) -> float:
        own = sum(int(g.count_nonzero()) for g in gradients), sum(map(torch.numel, gradients))
        nonzero, entries = map(sum, zip(*self.processes.all_gather(own), strict=True))
        return float(nonzero / entries)

    def full_state_dict(self, weights: dict[str, Any]) -> dict[str, Any]:
        def gathered(tensor: Any) -> Any:
            whole = shards.full_tensor(tensor)
            return whole.to("cpu") if self.processes.rank == 0 else None

        return map_tensors(gathered, weights)  # type: ignore[no-any-return]

    def write(self, folder: Path, state: Mapping[str, Any]) -> None:
        path = files.path_of(folder, state["step"])
        self.processes.on_rank_zero(partial(files.remove, path))
        rest = shards.write(files.shards_of(path), files.pack(state), self._files)
        self.processes.on_rank_zero(partial(files.save, folder, rest, sharded=True))

    def read(self, path: Path) -> dict[str, Any]:
        state = self.processes.load_on_rank_zero(partial(files.read, path))
        if "shards" in state:
            return shards.read(files.shards_of(path), state, self._mesh)
        sliced = {name for name, _ in self._model.named_parameters(remove_duplicate=False)}
        return shards.shard_state(state, sliced, self._mesh)

    def _pad_batches(self, batches: Iterable[Any]) -> Iterator[tuple[Any, bool]]:
        """Yield as many batches as rank 0 has, each with whether it is this process's own."""
        for batch in chain(batches, repeat(_NO_BATCH)):
            having = self.processes.all_gather(own := batch is not _NO_BATCH)
            if not any(having):
                return
            if not all(having):
                spare = self.processes.on_rank_zero(
                    partial(map_tensors, lambda t: t.to("cpu"), batch)
                )
            yield batch if own else spare, own

    def _score(self, work: Callable[[], Scored]) -> tuple[Tensor, Scored]:
        """Run the task so that the wrapped model returns only the loss, as FSDP's hooks need."""
        found: list[Scored] = []

        def loss_sum() -> Tensor:
            found.append(work())
            result, _ = found[0]
            if any(isinstance(v, DTensor) for v in (result.loss_sum, *result.metrics.values())):
                raise ConfigError(
                    "Under trainer.parallel=fsdp, the task uses a block's weights outside it.",
                    "To penalise them, set optimizer.weight_decay. Or use trainer.parallel=ddp.",
                )
            return result.loss_sum

        self._written = False
        loss = self.call(loss_sum)
        if self._written:
            raise ConfigError(
                "The model writes to its weights as it runs, and trainer.parallel=fsdp would lose "
                "what it wrote.",
                "Do that in a callback, or use trainer.parallel=ddp.",
            )
        return loss, found.pop()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _require_same_path(self, place: str, *_: Any) -> None:
        places = self.processes.all_gather(place)
        if other := next((rank for rank, at in enumerate(places) if at != places[0]), None):
            raise ConfigError(
                f"Under trainer.parallel=fsdp, every batch must take one path through the model, "
                f"but rank 0 {places[0]} where rank {other} {places[other]}.",
                "Use trainer.parallel=ddp.",
            )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_block(self, numbers: list[int], block: nn.Module, _: Any) -> None:
        for number, whole in _gathered(numbers, block):
            if whole.requires_grad and whole not in self._versions:
                whole.register_hook(partial(self._on_gradient, number))
                keep_dense(whole)
            self._versions[whole] = whole._version

    @torch.no_grad()
    def _was_modified(self, number: int, whole: Tensor) -> Any:
        """Whether a weight has changed since it was gathered, also through `.data`."""
        own = self._parameters[number].to_local()  # type: ignore[attr-defined]
        start = self.processes.rank * math.ceil(len(whole) / self.processes.size)
        rows = whole[start : start + len(own)]
        return ((rows != own) & ~own.isnan()).any() | (whole._version != self._versions[whole])

    def _on_gradient(self, number: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is not None and self._batch_counts:
            self._used.add(number)
        # Not times 0: a mean over no items is NaN, and so may its gradient be.
        return gradient if gradient is None or self._batch_counts else torch.zeros_like(gradient)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_block(
        self, name: str, numbers: list[int], block: nn.Module, _: Any, output: Any
    ) -> Any:
        self._require_same_path(f"leaves {name}")
        for number, whole in _gathered(numbers, block):
            self._written = self._was_modified(number, whole) | self._written
        if any(isinstance(leaf, Tensor) and leaf._is_view() for leaf in tree_leaves(output)):
            # If a later layer changed a view in place, torch would lose its hook on it.
            output = tree_map_only(Tensor, torch.clone, output)
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        going_back = partial(self._require_same_path, f"goes back through {name}")
        register_multi_grad_hook([t for t in tensors if t.requires_grad], going_back, mode="any")
        return output


def _gathered(numbers: list[int], block: nn.Module) -> Iterator[tuple[int, Tensor]]:
    """The block's parameters that are gathered at the moment, each with its number."""
    pairs = zip(numbers, block.parameters(), strict=True)
    return ((number, weight) for number, weight in pairs if not isinstance(weight, DTensor))


def _blocks(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules to shard one by one: members of the outermost `Sequential`s and `ModuleList`s.

    A member that shares a weight with another module is left to the root.
    """

    def uses(module: nn.Module) -> Counter[int]:
        # By id, so that this keeps no whole weight alive.
        return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))

    def within(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            own, holder = uses(child), isinstance(child, (*lists, nn.ModuleDict))
            whole = own and all(count == everywhere[weight] for weight, count in own.items())
            if isinstance(module, lists) and whole and not holder:
                yield prefix + name, child
            else:
                yield from within(child, f"{prefix}{name}.")

    lists, everywhere = (nn.ModuleList, nn.Sequential), uses(model)
    return within(model, "")
