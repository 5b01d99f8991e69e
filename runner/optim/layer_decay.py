"""`param_groups=layer_decay`: how far below the head each parameter lies."""

from typing import Any

from torch import nn


def by_layer(
    groups: list[dict[str, Any]], model: nn.Module, factor: float, lr: float
) -> list[dict[str, Any]]:
    """Split each group by layer. Each layer's rate is `factor` times that of the one above it."""
    below = _layers_below_head(model)
    return [
        group | {"params": [p for p in group["params"] if below[p] == n], "lr": lr * factor**n}
        for group in groups
        for n in sorted({below[p] for p in group["params"]})
    ]


def _layers_below_head(model: nn.Module) -> dict[nn.Parameter, int]:
    """What comes before the first block is one layer, and so is what follows the last."""
    blocks = _blocks(model, nn.ModuleList) or _blocks(model, nn.Sequential) or model.children()
    # A weight that several blocks share belongs to the first of them.
    owner = {p: block for block in reversed(list(blocks)) for p in block.parameters()}
    numbers: dict[nn.Module, int] = {}
    depth = {}
    for parameter in model.parameters():
        if parameter in owner:
            depth[parameter] = numbers.setdefault(owner[parameter], len(numbers) + 1)
        else:
            depth[parameter] = len(numbers) + 1 if numbers else 0
    top = max(depth.values())
    return {parameter: top - own for parameter, own in depth.items()}


def _blocks(module: nn.Module, container: type[nn.Module]) -> list[nn.Module]:
    """The members of the outermost containers of this kind that hold several layers."""
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    if isinstance(module, container) and len(children) > (container is nn.Sequential):
        return children
    return [block for child in children for block in _blocks(child, container)]
