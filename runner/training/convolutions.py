"""Under vmap a convolution becomes a grouped one, which CPUs do slowly. A matrix product is not."""

from functools import partial

from torch import Tensor, nn


def use_matrix_products(model: nn.Module) -> None:
    for layer in model.modules():
        # Not a subclass, which may have a forward of its own.
        if type(layer) is nn.Conv1d and _is_plain(layer):
            layer.forward = partial(_conv1d, layer)  # type: ignore[method-assign]


def _is_plain(layer: nn.Conv1d) -> bool:
    dense = layer.groups == 1 and layer.dilation == (1,)
    return dense and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def _conv1d(layer: nn.Conv1d, x: Tensor) -> Tensor:
    (kernel,), (stride,), padding = layer.kernel_size, layer.stride, int(layer.padding[0])
    x = nn.functional.pad(x.transpose(-1, -2), (0, 0, padding, padding))
    windows = x.unfold(-2, kernel, stride).transpose(-1, -2).flatten(-2)
    weight = layer.weight.transpose(1, 2).flatten(1)
    return nn.functional.linear(windows, weight, layer.bias).transpose(-1, -2)
