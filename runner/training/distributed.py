"""Data parallel over torchrun's processes.

Every step of the protocol begins with an `exchange` of small messages over gloo. A process that
has failed or left sends that instead, so the others never wait on it. Tensors then go over NCCL
on GPUs and over gloo on CPUs.
"""

import gc
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from runner.base import console
from runner.base.errors import Fatal, RunnerError
from runner.base.metrics import Totals
from runner.training.processes import Processes

T = TypeVar("T")


class PeerFailed(RunnerError):
    """Another process raised, and said so."""


class PeerLost(Fatal):
    """Another process was killed, or left."""


class Distributed(Processes):
    def __init__(self) -> None:
        dist.init_process_group("gloo")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._nccl: Any = None
        self._broken = False
        # The last error that every process knows of.
        self._shared: BaseException | None = None

    def exchange(self, value: T) -> list[T]:
        messages = self._gather("value", value)
        for rank, (kind, content) in enumerate(messages):
            if kind == "left":
                self._shared = PeerLost(f"Rank {rank} has left.")
            elif kind != "value":
                error = PeerLost if kind == "fatal" else PeerFailed
                self._shared = error(f"Rank {rank} failed: {content}")
            else:
                continue
            raise self._shared
        return [content for _, content in messages]

    def combine(
        self, totals: Totals, parameters: Sequence[torch.Tensor], device: torch.device
    ) -> Totals:
        # A rank whose share was empty knows no metric's name and has no gradient.
        missing = [index for index, parameter in enumerate(parameters) if parameter.grad is None]
        messages = self.exchange((list(totals.sums), missing))
        names = list(dict.fromkeys(name for listed, _ in messages for name in listed))
        unused = set.intersection(*(set(indices) for _, indices in messages))

        values = [totals.count, *(totals.sums.get(name, 0.0) for name in names)]
        sums = torch.stack([_on(device, value) for value in values])
        mine = sums[0].clone()
        self._reduce(sums)
        share = mine / sums[0].where(sums[0] > 0, 1.0)
        used = [parameter for index, parameter in enumerate(parameters) if index not in unused]
        for dtype in dict.fromkeys(parameter.dtype for parameter in used):
            alike = [parameter for parameter in used if parameter.dtype == dtype]
            flat = torch.cat([_dense_gradient(parameter).flatten() for parameter in alike])
            self._reduce(flat.mul_(share))
            for parameter, part in zip(alike, flat.split([p.numel() for p in alike]), strict=True):
                parameter.grad = torch.empty_like(parameter).copy_(part.view_as(parameter))
        count, *rest = sums.unbind()
        return Totals(count, dict(zip(names, rest, strict=True)))

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        self.exchange(None)
        for tensor in tensors:
            # Through .data, so that a frozen weight still counts as never written to.
            whole = tensor.data.contiguous()
            with self._watching():
                dist.broadcast(whole, 0, self._group(whole))
            tensor.data.copy_(whole)

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
            self.exchange(None)
        except Exception as error:
            if error is not self._shared:
                self._shared = error
                text = traceback.format_exception_only(error)[0].strip().rpartition("errors.")[2]
                with suppress(PeerLost):
                    self._gather("fatal" if isinstance(error, Fatal) else "failed", text)
            raise

    def leave(self, status: int) -> int:
        with suppress(PeerLost):
            messages = self._gather("left", status)
            while any(kind != "left" for kind, _ in messages):
                messages = self._gather("left", status)
            # Garbage that holds the group would keep its threads alive until Python exits.
            gc.collect()
            dist.destroy_process_group()
            return int(messages[0][1])
        return status or 1

    def _gather(self, kind: str, content: Any) -> list[tuple[str, Any]]:
        messages: list[Any] = [None] * self.size
        with self._watching():
            dist.all_gather_object(messages, (kind, content))
        return messages

    def _reduce(self, tensor: torch.Tensor) -> None:
        with self._watching():
            dist.all_reduce(tensor, group=self._group(tensor))

    def _group(self, tensor: torch.Tensor) -> Any:
        if tensor.is_cuda and self._nccl is None:
            self._nccl = dist.new_group(backend="nccl")
        return self._nccl if tensor.is_cuda else None

    @contextmanager
    def _watching(self) -> Iterator[None]:
        if self._broken:
            raise PeerLost("The connection to the other processes is lost.")
        try:
            yield
        except RuntimeError as error:
            self._broken, console.muted = True, False
            self._shared = PeerLost(
                f"Rank {self.rank} lost another process: {str(error).splitlines()[0][:200]}",
                "The same command continues from the last checkpoint.",
            )
            raise self._shared from None


@cache
def connect() -> Distributed:
    processes = Distributed()
    console.muted = processes.rank != 0
    return processes


def leave(status: int) -> int:
    """Wait for the others and take rank 0's exit status: torchrun kills all when one fails."""
    return connect().leave(status) if dist.is_initialized() else status


def _on(device: torch.device, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.to(device)
    return torch.full((), value, dtype=torch.float64, device=device)


def _dense_gradient(parameter: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
