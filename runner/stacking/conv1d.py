"""A 1-D convolution as a matrix product. vmap would make it a grouped one, which is slow.

The examples are kept in the last dimension, so that every copy moves long runs of memory.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    step, margin, gap = (
        v[0] if isinstance(v, tuple | list) else v for v in (stride, padding, dilation)
    )
    if (x.ndim, gap, groups) != (3, 1, 1) or isinstance(margin, str):
        return NotImplemented
    taps = _Taps(x.shape[2], weight.shape[2], step, margin)
    windows = _Windows.apply(x.permute(1, 2, 0), taps).view(-1, taps.outputs * len(x))
    y: Tensor = torch.mm(weight.flatten(1), windows)
    if bias is not None:
        y += bias[:, None]
    return y.view(-1, taps.outputs, len(x)).permute(2, 0, 1)


class _Taps(NamedTuple):
    length: int
    kernel: int
    stride: int
    padding: int

    @property
    def outputs(self) -> int:
        return (self.length + 2 * self.padding - self.kernel) // self.stride + 1

    def reach(self) -> Iterator[tuple[int, slice, slice]]:
        """Each tap of the kernel, the outputs for which it misses the padding, and their inputs."""
        for tap in range(self.kernel):
            shift = tap - self.padding
            first = max(0, -(shift // self.stride))
            end = max(first, min(self.outputs, (self.length - 1 - shift) // self.stride + 1))
            start = shift + first * self.stride
            inputs = slice(start, start + (end - first) * self.stride, self.stride)
            yield tap, slice(first, end), inputs


class _Windows(torch.autograd.Function):
    """From (..., position, example) to (..., tap, output, example). torch's unfold does the same,
    but its backward pass takes longer than the rest of the layer."""

    @staticmethod
    def forward(x: Tensor, taps: _Taps) -> Tensor:
        windows = x.new_empty(*x.shape[:-2], taps.kernel, taps.outputs, x.shape[-1])
        for tap, outputs, inputs in taps.reach():
            windows[..., tap, outputs, :] = x[..., inputs, :]
            if outputs.start:
                windows[..., tap, : outputs.start, :].zero_()
            if outputs.stop < taps.outputs:
                windows[..., tap, outputs.stop :, :].zero_()
        return windows

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, _Taps], output: Tensor) -> None:
        ctx.shape, ctx.taps = inputs[0].shape, inputs[1]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = gradients[0].new_zeros(ctx.shape)
        for tap, outputs, inputs in ctx.taps.reach():
            total[..., inputs, :].add_(gradients[0][..., tap, outputs, :])
        return total, None

    @staticmethod
    def vmap(info: Any, in_dims: Any, *given: Any) -> tuple[Tensor, int]:
        x, taps = given
        return _Windows.apply(x.movedim(in_dims[0], 0), taps), 0
