"""Both AdamWs, SGD and Muon, on matrices whose rows are runs. They overwrite the gradient."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Those of torch's Muon.
_NEWTON_SCHULZ, _SMALLEST_NORM = (3.4445, -4.7750, 2.0315), 1e-7


class Block(NamedTuple):
    """The columns of one parameter group."""

    weights: Tensor
    gradient: Tensor
    state: Mapping[str, Tensor]
    shapes: Sequence[torch.Size]


class Settings(NamedTuple):
    """Each is of shape (groups, runs, 1), or broadcasts to it."""

    lr: Tensor
    momentum: Tensor
    weight_decay: Tensor
    beta2: Tensor
    eps: Tensor
    # 1, or 0 for a run that must not change. Its rate is 0 too.
    moves: Tensor
    # The updates that a run has made, with this one.
    step: Tensor


def columns(matrix: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Split a matrix with a row for each run into views of shape (runs, *parameter's shape)."""
    parts = matrix.split([shape.numel() for shape in shapes], dim=-1)
    pairs = zip(parts, shapes, strict=True)
    return [part.view((*matrix.shape[:-1], *shape)).detach() for part, shape in pairs]


def _with_scalars(blocks: Sequence[Block], *scalars: Tensor) -> "zip[tuple[Block, Tensor]]":
    return zip(blocks, torch.stack(scalars, 1).to(blocks[0].weights.dtype), strict=True)


def _adamw(blocks: Sequence[Block], s: Settings, corrects: bool, as_torch: bool) -> None:
    n = s.step.clamp(min=1)
    root = (1 - s.beta2**n).sqrt()
    size = s.lr * root / (1 - s.momentum**n) if corrects else s.lr
    # torch adds eps after dividing √v by this root.
    eps = s.eps * root if as_torch else s.eps
    rests = (1 - s.momentum) * s.moves, (1 - s.beta2) * s.moves
    for block, scalars in _with_scalars(blocks, *rests, eps, -size, 1 - s.lr * s.weight_decay):
        (weights, g, state, _), (rest1, rest2, eps, size, keep) = block, scalars
        m = state["exp_avg"].lerp_(g, rest1)
        v = state["exp_avg_sq"].lerp_(g.mul_(g), rest2)
        if (max_v := state.get("max_exp_avg_sq")) is not None:
            v = max_v.clamp_(min=v)
        direction = m / v.sqrt().add_(eps)
        if as_torch:
            weights.mul_(keep).addcmul_(direction, size)
        else:
            weights.addcmul_(direction, size).mul_(keep)


def _torch_adamw(blocks: Sequence[Block], s: Settings, keys: Mapping[str, Any]) -> None:
    _adamw(blocks, s, corrects=True, as_torch=True)


def _reference_adamw(blocks: Sequence[Block], s: Settings, keys: Mapping[str, Any]) -> None:
    _adamw(blocks, s, keys["correct_bias"], as_torch=False)


def _sgd(blocks: Sequence[Block], s: Settings, keys: Mapping[str, Any]) -> None:
    scalars = -s.lr, s.momentum.where(s.moves > 0, 1.0), s.weight_decay * s.moves
    for (weights, g, state, _), (size, momentum, decay) in _with_scalars(blocks, *scalars):
        velocity = state["momentum_buffer"].mul_(momentum).add_(g.addcmul_(weights, decay))
        weights.addcmul_(g.addcmul_(velocity, momentum) if keys["nesterov"] else velocity, size)


def _muon(blocks: Sequence[Block], s: Settings, keys: Mapping[str, Any]) -> None:
    scalars = -s.lr, s.momentum, (1 - s.momentum) * s.moves, 1 - s.lr * s.weight_decay
    for block, (size, momentum, rest, keep) in _with_scalars(blocks, *scalars):
        weights, g, state, shapes = block
        velocity = state["momentum_buffer"].lerp_(g, rest)
        updates = columns(g.lerp_(velocity, momentum) if keys["nesterov"] else velocity, shapes)
        for matrix, update in zip(columns(weights.mul_(keep), shapes), updates, strict=True):
            _, height, width = matrix.shape
            if keys["adjust_lr_fn"] == "original":
                scale = math.sqrt(max(1, height / width))
            else:
                scale = 0.2 * math.sqrt(max(height, width))
            direction = orthogonalized(update, keys["ns_steps"]).to(matrix.dtype)
            matrix.addcmul_(direction, size[:, None], value=scale)


def orthogonalized(matrices: Tensor, steps: int) -> Tensor:
    """The Newton-Schulz iteration of torch's Muon, in bfloat16 as there, for each matrix."""
    (a, b, c), tall = _NEWTON_SCHULZ, matrices.shape[1] > matrices.shape[2]
    x: Tensor = matrices.bfloat16().mT if tall else matrices.bfloat16()
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=_SMALLEST_NORM)
    for _ in range(steps):
        gram = x.bmm(x.mT)
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


RULES: dict[str, Callable[[Sequence[Block], Settings, Mapping[str, Any]], None]] = {
    "torch_adamw": _torch_adamw,
    "reference_adamw": _reference_adamw,
    "sgd": _sgd,
    "muon": _muon,
}
