"""Communication among torchrun's processes, so that an error in one ends them all.

They exchange small messages over gloo before they move tensors. A process that has failed or left
says so in place of its message, so the others do not wait for it. Tensors go over a separate
process group: NCCL on GPUs, and gloo on CPUs.
"""

import gc
import os
import pickle
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from runner.base import console
from runner.base.errors import Fatal, RunnerError
from runner.training.devices import map_tensors, tensors_in
from runner.training.distributed.process_group import Processes

T = TypeVar("T")
# A kind (value, failed, fatal or left) and its content.
Message = tuple[str, Any]

_SECONDS_FOR_THE_OTHERS = 20
_SHORT = 512
_GOES_ON = "The same command continues from the last checkpoint."


class PeerLost(Fatal):
    """Another process was killed, or left."""


class TorchrunProcesses(Processes):
    def __init__(self) -> None:
        dist.init_process_group("gloo")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # Whether the others may be inside one of torch's collectives, where no message reaches.
        self.in_collective = False
        self._groups: dict[str, Any] = {}
        self._broken = False
        # The last error that every process knows of.
        self._known_error: BaseException | None = None

    def all_gather(self, value: T) -> list[T]:
        return self.start_all_gather(value)()

    def start_all_gather(self, value: T) -> Callable[[], list[T]]:
        """Returns a function that waits for the values. Call it before the next exchange."""
        receive = self._send("value", value)
        return lambda: self._values(receive())

    def _values(self, messages: list[Message]) -> list[Any]:
        for rank, (kind, content) in enumerate(messages):
            if kind == "left":
                self._known_error = PeerLost(f"Rank {rank} has left.")
                raise self._known_error
            if kind != "value":
                error = PeerLost if kind == "fatal" else RunnerError
                self._known_error = error(f"Rank {rank} failed: {content}")
                raise self._known_error
        return [content for _, content in messages]

    def load_on_rank_zero(self, work: Callable[[], T]) -> T:
        value: Any = work() if self.rank == 0 else None
        outline, dense = self.on_rank_zero(lambda: _without_tensors(value))
        if self.rank:
            flags = iter(dense)
            value = map_tensors(
                lambda t: torch.empty_like(t, device="cpu") if next(flags) else t, outline
            )
        self.broadcast(t for t, sent in zip(tensors_in(value), dense, strict=True) if sent)
        return value  # type: ignore[no-any-return]

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        self.all_gather(None)
        for tensor in tensors:
            # Through .data, so that a frozen weight still counts as never written to.
            whole = tensor.data.contiguous()
            group = self.group(whole.device)
            with self._detecting_lost_peer():
                # As bytes, since neither backend knows every type.
                dist.broadcast(whole.view(whole.numel()).view(torch.uint8), 0, group)
            tensor.data.copy_(whole)

    def group(self, device: torch.device) -> Any:
        """The process group for tensors on this device."""
        if device.type not in self._groups:
            self.all_gather(None)
            with self._detecting_lost_peer():
                backend = "nccl" if device.type == "cuda" else "gloo"
                self._groups[device.type] = dist.new_group(backend=backend)
        return self._groups[device.type]

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        try:
            yield
            self.all_gather(None)
        except Exception as error:
            # The groups may hold half of a collective, so the next run gets new ones.
            self._groups = {}
            if error is not self._known_error:
                self._send_error(error)
            raise
        finally:
            self.in_collective = False

    def leave(self, status: int) -> int:
        with suppress(PeerLost):
            messages = self._gather("left", status)
            while any(kind != "left" for kind, _ in messages):
                messages = self._gather("left", status)
            # Whatever still holds a group would keep its threads alive until Python exits.
            self._groups, self._known_error = {}, None
            gc.collect()
            dist.destroy_process_group()
            return int(messages[0][1])
        return status or 1

    def _send_error(self, error: Exception) -> None:
        """Tell the others of an error. If they are stuck in a collective, exit to free them."""
        self._known_error = error
        text = traceback.format_exception_only(error)[0].strip().rpartition("errors.")[2]
        timeout = threading.Timer(_SECONDS_FOR_THE_OTHERS, self._quit, [error])
        if self.in_collective:
            timeout.start()
        try:
            self._gather("fatal" if isinstance(error, Fatal) else "failed", text)
        except PeerLost:
            if self.in_collective:
                raise self._lost(error) from None
        finally:
            timeout.cancel()

    def _quit(self, error: Exception) -> None:
        console.muted = False
        console.report(error)
        console.report(PeerLost(f"Rank {self.rank} failed while the others wait for it.", _GOES_ON))
        os._exit(1)

    def _send(self, kind: str, content: Any) -> Callable[[], list[Message]]:
        """Start sending a message to all, and return a function that waits for everyone's.

        Short messages take one round trip of a fixed size. A longer one takes a second.
        """
        packed = pickle.dumps((kind, content))
        short = bytearray(packed if len(packed) <= _SHORT else b"").ljust(_SHORT, b"\0")
        sent = torch.frombuffer(short * self.size, dtype=torch.uint8)
        with self._detecting_lost_peer():
            arrival: Any = dist.all_to_all_single(rows := sent.clone(), sent, async_op=True)

        def receive() -> list[Message]:
            with self._detecting_lost_peer():
                arrival.wait()
                if rows[::_SHORT].all():
                    return [pickle.loads(row.numpy().tobytes()) for row in rows.split(_SHORT)]
                messages: list[Any] = [None] * self.size
                dist.all_gather_object(messages, (kind, content))
            return messages

        return receive

    def _gather(self, kind: str, content: Any) -> list[Message]:
        return self._send(kind, content)()

    @contextmanager
    def _detecting_lost_peer(self) -> Iterator[None]:
        if self._broken:
            raise PeerLost("The connection to the other processes is lost.")
        try:
            yield
        except RuntimeError as error:
            raise self._lost(error) from None

    def _lost(self, error: Exception) -> PeerLost:
        self._broken, console.muted = True, False
        # The whole message, since NCCL gives the cause last.
        self._known_error = PeerLost(
            f"Rank {self.rank} lost another process: {error}".strip(), _GOES_ON
        )
        return self._known_error


@cache
def connect() -> TorchrunProcesses:
    processes = TorchrunProcesses()
    console.muted = processes.rank != 0
    return processes


def leave(status: int) -> int:
    """Wait for the others and take rank 0's exit status: torchrun kills all when one fails."""
    return connect().leave(status) if dist.is_initialized() else status


def _without_tensors(value: Any) -> tuple[Any, list[bool]]:
    """`value` without the contents of its dense tensors, and which those are."""

    def dense(tensor: Any) -> bool:
        return type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided

    outline = map_tensors(lambda tensor: tensor.to("meta") if dense(tensor) else tensor, value)
    return outline, list(map(dense, tensors_in(value)))
