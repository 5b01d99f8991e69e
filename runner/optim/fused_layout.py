"""torch's fused optimizer kernels ignore strides on a CPU, and walk through raw memory.

So they are right only if a parameter is dense, and its gradient and state have the same strides.
A slice such as `W[:, :4]` is not dense. Strides can also change during a run: when a state is
loaded, or when a callback assigns to `.data` or `.grad`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a block of memory, in any order of its dimensions."""
    if is_lazy(tensor) or tensor.is_contiguous():
        return True
    by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(by_stride).is_contiguous()


class FusedLayout:
    """Make a new one after loading the optimizer's state."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        # By the id of a dense parameter: the strides that it and its state were last seen with.
        self._strides: dict[int, tuple[int, ...]] = {}

    @contextmanager
    def aligned(self) -> Iterator[None]:
        """Around a step. A parameter that is not dense is updated in a copy, and written back."""
        originals = []
        for group in self._optimizer.param_groups:
            for parameter in group["params"] if group.get("fused") else ():
                gradient = parameter.grad
                if gradient is None or gradient.is_sparse:
                    continue
                if self._strides.get(id(parameter)) == parameter.stride() == gradient.stride():
                    continue
                if is_dense(parameter):
                    self._strides[id(parameter)] = parameter.stride()
                else:
                    originals.append((parameter, parameter.data))
                    parameter.data = parameter.data.contiguous()
                    self._strides.pop(id(parameter), None)
                self._match(parameter)
        try:
            yield
        finally:
            for parameter, original in originals:
                parameter.data = original.copy_(parameter.data)

    def _match(self, parameter: Tensor) -> None:
        """Give the gradient and the state the parameter's strides."""
        for tensor in (parameter.grad, *self._optimizer.state.get(parameter, {}).values()):
            shaped = isinstance(tensor, Tensor) and tensor.shape == parameter.shape
            if shaped and tensor is not None and tensor.stride() != parameter.stride():
                tensor.data = torch.empty_like(parameter.data, dtype=tensor.dtype).copy_(tensor)
