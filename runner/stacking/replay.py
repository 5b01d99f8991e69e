"""Running a recording: kernel by kernel, compiled, or as one CUDA graph."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx

from runner.base import console
from runner.base.errors import first_line
from runner.stacking.cuda_graph import CudaGraph, Program
from runner.stacking.preallocation import preallocate
from runner.stacking.recording import Recording

# Compiled programs by their source, since the stacks of a sweep are mostly alike.
_compiled: dict[str, Program | None] = {}


class Replay:
    """The program changes `state` in place. Its other inputs are new each time."""

    @torch.no_grad()
    def __init__(self, recording: Recording, state: Sequence[Tensor], compiled: bool) -> None:
        self.draws, fixed = recording.draws, [*recording.constants, *state]
        source = recording.program.code + str([(t.shape, t.dtype) for t in recording.inputs])
        if compiled and source not in _compiled:
            _compiled[source] = _compile(recording)
        if compiled and (program := _compiled[source]):
            self._program: Program = partial(program, *fixed)
        elif all(device.type == "cpu" for device in recording.devices):
            module, places = preallocate(recording, fixed)
            self._program = torch.inference_mode()(partial(bind_kernels(module), *places))
        else:
            self._program = partial(bind_kernels(recording.program), *fixed)
        if all(device.type == "cuda" for device in recording.devices):
            try:
                self._program = CudaGraph(self._program, recording.inputs[len(fixed) :], state)
            except Exception as error:
                _warn_once(f"The stack runs more slowly, without a CUDA graph: {first_line(error)}")

    @torch.no_grad()
    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._program(*inputs)


@cache
def _warn_once(text: str) -> None:
    console.warn(text)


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


def bind_kernels(program: fx.GraphModule) -> Program:
    """The program with its kernels bound in advance: a lookup takes longer than a small kernel."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(program.graph, {}))
    for node in graph.nodes:
        if kernel := getattr(node.target, "_op", None):
            node.target = partial(kernel)
            vars(node.target).update(__name__=node.name, __module__=__name__)
    return fx.GraphModule({}, graph).forward
