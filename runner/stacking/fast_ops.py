"""Replacements for torch's functions that are faster under vmap, in any model that calls them.

Each takes the arguments of the function that it replaces, and returns NotImplemented to leave a
call to vmap.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from runner.stacking.conv1d import conv1d
from runner.stacking.recording import Unstackable


class FastOps(TorchFunctionMode):
    """With `fast_layers`, results may have other strides than torch's, which a model can notice."""

    def __init__(self, fast_layers: bool, one_seed: bool) -> None:
        super().__init__()
        self._fast_layers, self._reshaped = fast_layers, list[tuple[Tensor, int]]()
        dropout = _dropout_with_one_mask if one_seed else functional.dropout
        if fast_layers:
            self._table = _ALWAYS | _FAST_LAYERS | {functional.dropout: dropout}
        else:
            self._table = _ALWAYS | {functional.dropout: partial(_in_memory_order, dropout)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, substitute = kwargs or {}, self._table.get(func)
        result = substitute(*args, **kwargs) if substitute and args else NotImplemented
        result = func(*args, **kwargs) if result is NotImplemented else result
        if self._fast_layers and getattr(func, "__name__", "") in _VIEWS_OR_COPIES and args:
            self._reshaped += [(t, t._version) for t in map(below_vmap, (args[0], result))]
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if any(tensor._version != version for tensor, version in self._reshaped):
            raise Unstackable("it writes to a reshaped tensor")


def below_vmap(tensor: Tensor) -> Tensor:
    functorch = torch._C._functorch
    return functorch.get_unwrapped(tensor) if functorch.is_batchedtensor(tensor) else tensor


class _CallWithRows(torch.autograd.Function):
    """Calls a function below vmap, where each tensor has the rows as its first dimension."""

    @staticmethod
    def forward(function: Any, *tensors: Any) -> Any:
        # None of them differs between the rows.
        return NotImplemented

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None: ...

    @staticmethod
    def vmap(info: Any, in_dims: Any, function: Any, *tensors: Any) -> tuple[Tensor, int]:
        def with_rows(tensor: Tensor | None, dim: int | None) -> Tensor | None:
            if tensor is not None and dim is None:
                return tensor.expand(info.batch_size, *tensor.shape)
            return tensor if tensor is None or not dim else tensor.movedim(dim, 0)

        return function(*map(with_rows, tensors, in_dims[1:])), 0


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """Computed transposed, so that the weight's gradient comes out in the weight's layout."""
    if weight.ndim != 2:
        return NotImplemented
    if x.ndim != 2:
        return _CallWithRows.apply(_linear_of_rows, x, weight, bias)
    y = torch.mm(weight, x.t())
    return (y if bias is None else y + bias.to(y.dtype).unsqueeze(1)).t()


def _linear_of_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    flat = x.reshape(len(x), -1, x.shape[-1])
    y = flat.bmm(weight.mT) if bias is None else bias[:, None].baddbmm(flat, weight.mT)
    return y.view(*x.shape[:-1], -1)


def _cross_entropy(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    **others: Any,
) -> Any:
    unusual = any(isinstance(value, Tensor) or value for value in others.values())
    if unusual or reduction != "sum" or (logits.ndim, target.ndim) != (2, 1):
        return NotImplemented
    logits = logits.float() if logits.element_size() < 4 else logits
    ignored = target == ignore_index
    # Take the softmax along whichever dimension keeps the tensor contiguous.
    classes = 0 if logits.stride(0) == 1 else 1
    scores = (logits if classes else logits.t()).log_softmax(classes)
    right = scores.gather(classes, target.masked_fill(ignored, 0).unsqueeze(classes))
    return -right.squeeze(classes).masked_fill(ignored, 0).sum()


def _argmax(x: Tensor, dim: int | None = None, keepdim: bool = False, **others: Any) -> Any:
    """`argmax` is slow along a dimension that is not contiguous, and `max` is not."""
    return NotImplemented if dim is None or others else x.max(dim, keepdim).indices


def _view(x: Tensor, *shape: Any, **keys: Any) -> Any:
    """`reshape` in place of `view`, since the fast layers' outputs may not be contiguous."""
    return NotImplemented if keys or isinstance(shape[0], torch.dtype) else x.reshape(*shape)


def _in_memory_order(dropout: Callable[..., Tensor], x: Tensor, **keys: Any) -> Tensor:
    """torch draws a mask in the order of the memory, and vmap in that of the dimensions."""
    order = sorted(range(x.ndim), key=lambda dim: -x.stride()[dim])
    return dropout(x.permute(order), **keys).permute([*map(order.index, range(x.ndim))])


def _dropout_with_one_mask(x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    """The mask is drawn outside vmap, which on CUDA would use another kernel than a lone run."""
    if not (training and p):
        return x
    shape, dtype, device = x.shape, x.dtype, x.device
    with temporarily_pop_interpreter_stack():
        mask = functional.dropout(torch.ones(shape, dtype=dtype, device=device), p, True, inplace)
    return x.mul_(mask) if inplace else x * mask


def _by_channel(function: Callable[..., Tensor], x: Tensor, *tensors: Tensor | None) -> Any:
    """One call for all rows, with their channels side by side, and the channels last in memory."""

    def side_by_side(x: Tensor, *tensors: Tensor | None) -> Tensor:
        images = x.permute(1, 3, 4, 0, 2).flatten(3).contiguous().permute(0, 3, 1, 2)
        if images.requires_grad:
            # Kernels are several times slower on two layouts at once.
            images.register_hook(lambda g: g.contiguous(memory_format=torch.channels_last))
        y = function(images, *(None if t is None else t.flatten(0, 1) for t in tensors))
        return torch.unflatten(y, 1, (len(x), -1)).transpose(0, 1)

    return _CallWithRows.apply(side_by_side, x, *tensors) if x.ndim == 4 else NotImplemented


def _conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    def grouped(images: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor:
        rows = len(weights) // len(weight)
        return functional.conv2d(images, weights, biases, stride, padding, dilation, groups * rows)

    return _by_channel(grouped, x, weight, bias)


def _pool(function: Any, x: Tensor, *args: Any, **keys: Any) -> Any:
    return _by_channel(lambda images: function(images, *args, **keys), x)


def _batch_norm(
    x: Tensor, mean: Any, variance: Any, weight: Any = None, bias: Any = None, **keys: Any
) -> Any:
    return _by_channel(partial(functional.batch_norm, **keys), x, mean, variance, weight, bias)


def _embedding(ids: Tensor, weight: Tensor, **keys: Any) -> Any:
    """Row by row. vmap joins the tables, and then only the first has its `padding_idx`."""

    def each(ids: Tensor, weights: Tensor) -> Tensor:
        return torch.stack(list(map(partial(functional.embedding, **keys), ids, weights)))

    return NotImplemented if keys.get("max_norm") else _CallWithRows.apply(each, ids, weight)


def _attention(*given: Any, attn_mask: Tensor | None = None, **keys: Any) -> Any:
    """The rows join the examples, so that the fused kernels take them."""
    if len(given) != 3 or keys.get("dropout_p") or {each.ndim for each in given} != {4}:
        return NotImplemented
    if attn_mask is not None:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.ndim)].expand(len(given[0]), -1, -1, -1)

    def joined(*tensors: Any) -> Tensor:
        q, k, v, mask = (None if each is None else each.flatten(0, 1) for each in tensors)
        y: Tensor = functional.scaled_dot_product_attention(q, k, v, mask, **keys)  # type: ignore[arg-type]
        return torch.unflatten(y, 0, (len(tensors[0]), -1))

    return _CallWithRows.apply(joined, *given, attn_mask)


_POOLS = (functional.max_pool2d, functional.avg_pool2d, functional.adaptive_avg_pool2d)
# These return a view or a copy, depending on the strides. So a later in-place write may reach the
# original in a lone run and not in a stack, or the other way round.
_VIEWS_OR_COPIES = {"view", "reshape", "reshape_as", "flatten", "ravel", "contiguous"}
_ALWAYS: dict[Any, Callable[..., Any]] = {
    functional.embedding: _embedding,
    functional.scaled_dot_product_attention: _attention,
}
_FAST_LAYERS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.cross_entropy: _cross_entropy,
    functional.conv1d: conv1d,
    functional.conv2d: _conv2d,
    functional.batch_norm: _batch_norm,
    **{pool: partial(_pool, pool) for pool in _POOLS},
    **dict.fromkeys((Tensor.argmax, torch.argmax), _argmax),
    Tensor.view: _view,
}
