"""Running a recording: kernel by kernel, compiled, or as one CUDA graph."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from runner.base import console
from runner.base.errors import first_line
from runner.stacking.recording import Recording

Program = Callable[..., Sequence[Tensor]]

# Compiled programs by their source, since the stacks of a sweep are mostly alike.
_compiled: dict[str, Program | None] = {}


class Replay:
    """The program changes `state` in place. Its other inputs are new each time."""

    @torch.no_grad()
    def __init__(self, recording: Recording, state: Sequence[Tensor], compiled: bool) -> None:
        self.draws, self._fixed = recording.draws, [*recording.constants, *state]
        source = recording.program.code + str([(t.shape, t.dtype) for t in recording.inputs])
        if compiled and source not in _compiled:
            _compiled[source] = _compile(recording)
        self._program = (_compiled[source] if compiled else None) or _direct(recording.program)
        self._graph: torch.cuda.CUDAGraph | None = None
        if all(device.type == "cuda" for device in recording.devices):
            # Some kernels cannot be captured. They are then launched one by one, to the same end.
            with suppress(Exception):
                self._graph = self._capture(recording.inputs)

    def _capture(self, copies: Sequence[Tensor]) -> torch.cuda.CUDAGraph:
        """A graph reads and writes fixed places. Capturing it runs nothing."""
        graph, before = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
        # A kernel that waits for the host is found first: within a capture it would spoil the GPU.
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        try:
            self._program(*copies)
        finally:
            torch.cuda.set_sync_debug_mode(before)
        self._inputs = copies[len(self._fixed) :]
        # Other threads may use the GPU meanwhile, as a loader's does to pin memory.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self._outputs = self._program(*self._fixed, *self._inputs)
        return graph

    @torch.no_grad()
    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._graph is None:
            return self._program(*self._fixed, *inputs)
        for place, value in zip(self._inputs, inputs, strict=True):
            place.copy_(value)
        self._graph.replay()
        return [output.clone() for output in self._outputs]


def _compile(recording: Recording) -> Program | None:
    # Workers have the other cores.
    options: dict[str, Any] = {"compile_threads": torch.get_num_threads()}
    program = torch.compile(
        recording.program.forward, fullgraph=True, dynamic=False, options=options
    )
    try:
        program(*recording.inputs)
    except Exception as error:
        console.warn(f"The stack runs uncompiled: {first_line(error)}")
        return None
    return program


def _direct(program: fx.GraphModule) -> Program:
    """The program with its kernels bound in advance: a lookup takes longer than a small kernel."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(program.graph, {}))
    for node in graph.nodes:
        if kernel := getattr(node.target, "_op", None):
            node.target = partial(kernel)
            vars(node.target).update(__name__=node.name, __module__=__name__)
    return fx.GraphModule({}, graph).forward
