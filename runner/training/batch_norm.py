"""Batch-norm statistics for averaged weights. Those from training belong to other weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from runner.base.seeding import permutation
from runner.data.splits import Split
from runner.training.batch_results import evaluating

_BATCHES = 32


def training_norms(model: nn.Module) -> list[_BatchNorm]:
    return [m for m in model.modules() if isinstance(m, _BatchNorm) and m.training]


@contextmanager
def recomputed_statistics(
    model: nn.Module, train: Split, batch_size: int, forward: Callable[[Any], object]
) -> Iterator[None]:
    """As torch's `swa_utils.update_bn`, on the same sample of `train` each time.

    `forward` calls the model on a batch. Afterwards the statistics are those of training again.
    """
    norms = training_norms(model)
    momenta = [norm.momentum for norm in norms]
    buffers = {buffer: buffer.clone() for norm in norms for buffer in norm.buffers()}
    try:
        if buffers:
            rows = train.rows[permutation(len(train), "batch norm")]
            # Full batches only: a short one would count as much as the others.
            count = min(_BATCHES, max(1, len(rows) // batch_size))
            with evaluating(model):
                for norm in norms:
                    norm.reset_running_stats()
                    norm.train().momentum = None
                for batch in rows.split(batch_size)[:count]:
                    forward(train.batch(batch, "batch norm"))
        yield
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
        for buffer, saved in buffers.items():
            buffer.copy_(saved)
