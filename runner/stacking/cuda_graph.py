"""Running a program as one CUDA graph, which launches all of its kernels in one call."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

Program = Callable[..., Sequence[Tensor]]


class CudaGraph:
    """`program` changes `state` in place, and draws no random numbers.

    If it cannot be captured, this raises, and leaves the state and the process as they were.
    """

    def __init__(self, program: Program, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> None:
        self._graph, self._inputs = torch.cuda.CUDAGraph(), inputs
        # Find a kernel that waits for the host now, since it would abort the capture.
        with restored(state), _refusing_to_wait():
            expected = program(*inputs)
        with _capturing(self._graph, state[0].device):
            self._outputs = program(*inputs)
        # A graph that has missed its kernels replays without an error, and trains nothing.
        with restored(state):
            for ours, theirs in zip(self(*inputs), expected, strict=True):
                if not torch.allclose(ours, theirs, rtol=0.05, equal_nan=True):
                    raise RuntimeError("the graph gives other results than its kernels")

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        # A graph reads and writes fixed places in memory.
        for place, value in zip(self._inputs, inputs, strict=True):
            place.copy_(value)
        self._graph.replay()
        return [output.clone() for output in self._outputs]


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    # A failed capture leaves the generator's state unusable, so it gets a copy.
    generator = torch.cuda.default_generators[device.index]
    original = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    # It also stays on its side stream. torch's own side stream is on the first GPU that captured.
    current, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    try:
        # Other threads may use the GPU meanwhile, as a loader's does to pin memory.
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            yield
    finally:
        torch.cuda.set_stream(current)
        generator.graphsafe_set_state(original)


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def restored(tensors: Sequence[Tensor]) -> Iterator[None]:
    copies = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)
