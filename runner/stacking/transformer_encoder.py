"""`nn.TransformerEncoder` with a padding mask, under vmap.

In evaluation it makes a nested tensor of the unpadded positions, which vmap cannot. Its ordinary
path gives the same there, but other values at the padding, where a nested tensor gives zeros.
A model that averages over all positions can tell, so the zeros are put in.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from runner.stacking.fast_ops import below_vmap


@contextmanager
def without_nested_tensors(encoders: Sequence[nn.TransformerEncoder]) -> Iterator[None]:
    with ExitStack() as undo:
        for encoder in encoders:
            if getattr(encoder, "use_nested_tensor", False) and not encoder.layers[0].training:
                encoder.use_nested_tensor = False
                undo.callback(setattr, encoder, "use_nested_tensor", True)
                last = encoder.layers[-1]
                undo.enter_context(last.register_forward_hook(_zero_padding, with_kwargs=True))
        yield


def _zero_padding(layer: nn.Module, args: Any, keys: dict[str, Any], output: Tensor) -> Tensor:
    """The conditions are those under which the encoder makes a nested tensor."""
    padding = keys.get("src_key_padding_mask")
    if padding is None or keys.get("src_mask") is not None or output.ndim != 3:
        return output
    allowed = torch.backends.mha.get_fastpath_enabled() and not torch.is_autocast_enabled()
    if not allowed or below_vmap(output).requires_grad:
        return output
    padded = padding != 0
    only_at_the_end = (padded[:, 1:] | ~padded[:, :-1]).all()
    return output.masked_fill((padded & only_at_the_end)[..., None], 0)
