"""A 1-D convolution as a matrix product. vmap would make it a grouped one, which is slow.

The examples are kept in the last dimension, so that every copy moves long runs of memory.
"""

from collections.abc import Iterator
from itertools import groupby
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
    windows = _windows(x.permute(1, 2, 0), taps)
    # The bias is the weight of a row of ones, which saves a pass over the result in each direction.
    last = weight.new_zeros(len(weight)) if bias is None else bias
    y = torch.mm(torch.cat([weight.flatten(1), last[:, None]], 1), windows)
    return y.view(-1, taps.outputs, len(x)).permute(2, 0, 1)


def _windows(x: Tensor, taps: "_Taps") -> Any:
    if torch.is_grad_enabled():
        return _Windows.apply(x, taps)
    # An evaluation is not recorded, and under vmap `apply` takes longer than a small layer.
    functorch = torch._C._functorch
    if not functorch.is_batchedtensor(x):
        return _Windows.forward(x, taps)
    rows = functorch.get_unwrapped(x).movedim(functorch.maybe_get_bdim(x), 0)
    return functorch._add_batch_dim(_windows(rows, taps), 0, functorch.maybe_get_level(x))


class _Taps(NamedTuple):
    length: int
    kernel: int
    stride: int
    padding: int

    @property
    def outputs(self) -> int:
        return (self.length + 2 * self.padding - self.kernel) // self.stride + 1

    def windows_in(self, matrix: Tensor) -> Tensor:
        """A view of shape (..., channel, tap, output, example)."""
        windows = torch.unflatten(matrix[..., :-1, :], -1, (self.outputs, -1))
        return torch.unflatten(windows, -3, (-1, self.kernel))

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
    """From (..., channel, position, example) to a matrix whose rows are (channel, tap) and then
    ones, and whose columns are (output, example). torch's unfold does much the same, but its
    backward pass takes longer than the rest of the layer."""

    @staticmethod
    def forward(x: Tensor, taps: _Taps) -> Tensor:
        *rows, channels, _, examples = x.shape
        matrix = x.new_empty(*rows, channels * taps.kernel + 1, taps.outputs * examples)
        matrix[..., -1, :].fill_(1)
        windows = taps.windows_in(matrix)
        for tap, outputs, inputs in taps.reach():
            windows[..., tap, outputs, :] = x[..., inputs, :]
            if outputs.start:
                windows[..., tap, : outputs.start, :].zero_()
            if outputs.stop < taps.outputs:
                windows[..., tap, outputs.stop :, :].zero_()
        return matrix

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, _Taps], output: Tensor) -> None:
        ctx.shape, ctx.taps = inputs[0].shape, inputs[1]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total, windows = gradients[0].new_empty(ctx.shape), ctx.taps.windows_in(gradients[0])
        # The last taps are a stride's worth, so they share no input, and can be copied.
        reach = list(ctx.taps.reach())
        added, copied = reach[: -ctx.taps.stride], reach[-ctx.taps.stride :]
        missed = set(range(ctx.taps.length))
        for tap, outputs, inputs in copied:
            total[..., inputs, :] = windows[..., tap, outputs, :]
            missed -= set(range(ctx.taps.length)[inputs])
        for _, run in groupby(enumerate(sorted(missed)), lambda pair: pair[1] - pair[0]):
            positions = [position for _, position in run]
            total[..., positions[0] : positions[-1] + 1, :].zero_()
        for tap, outputs, inputs in added:
            total[..., inputs, :].add_(windows[..., tap, outputs, :])
        return total, None

    @staticmethod
    def vmap(info: Any, in_dims: Any, *given: Any) -> tuple[Tensor, int]:
        x, taps = given
        return _Windows.apply(x.movedim(in_dims[0], 0), taps), 0
