"""One batch through a model, to see how much memory it takes and whether it can be stacked."""

import textwrap
import warnings
from contextlib import closing
from dataclasses import dataclass

import torch

from runner.base.errors import first_line, refusing_exit
from runner.base.holdings import generators_of
from runner.base.seeding import reseed
from runner.config.job import Job
from runner.data.feed import Feed
from runner.data.splits import Data
from runner.stacking.stacked import StackedEngine, Unstackable
from runner.training.assembly import build_model, build_task
from runner.training.devices import Placement
from runner.training.scoring import sums_of

# The weights, their gradient, two moments, and a copy while a checkpoint is written.
_COPIES = 5


@dataclass(frozen=True)
class Probe:
    # For one run: its weights and optimizer state, and what a batch keeps for the backward pass.
    size: int
    # Why it cannot be stacked, if that was asked and it cannot.
    obstacle: str | None = None


@refusing_exit()
def probe(job: Job, data: Data, placement: Placement, stack_below: float) -> Probe:
    """Stacking is tried only for a run smaller than `stack_below` bytes."""
    with closing(
        Feed(job, placement.data(data), 0, placement.device).updates(range(1, 2))
    ) as updates:
        batch = next(updates)[0]
    model, task = placement.module(build_model(job, data)), build_task(job, data, placement)
    kept: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.data_ptr()] = tensor.nbytes
        return tensor

    reseed("dropout", job.seed, 1, 0, 0, device=placement.device)
    owners = [task, *model.modules()]
    generators = list(map(generators_of, owners))
    with placement.autocast(), torch.autograd.graph.saved_tensors_hooks(note, lambda kept: kept):
        result = task(model, placement.batch(batch))
    size = sum(kept.values()) + sum(
        p.nbytes * (_COPIES if p.requires_grad else 1) for p in model.parameters()
    )
    if size >= stack_below:
        return Probe(size)
    if generators != list(map(generators_of, owners)):
        return Probe(size, "it or its task draws from a generator of its own")
    (result.loss_sum / sums_of(result)[0]).backward()
    try:
        with warnings.catch_warnings(action="ignore"):
            engine = StackedEngine([job] * 2, data, placement)
            _, stacked = engine.gradient([batch], step=1)
            engine.evaluate([batch])
        gradients = [p.grad for p in model.parameters() if p.requires_grad and p.grad is not None]
        alone = torch.cat([gradient.flatten() for gradient in gradients])
        tolerance = 0.05 if placement.precision == "bf16" or job.trainer.tf32 else 0.005
        if stacked is not None and (stacked[1] - alone).norm() > tolerance * alone.norm():
            raise Unstackable("its gradient comes out differently in a stack")
    except Unstackable as error:
        return Probe(size, str(error))
    except Exception as error:
        reason = first_line(error).partition(". ")[0].partition(": [")[0]
        reason = textwrap.shorten(reason, 120, placeholder="...")
        return Probe(size, f"it does not run under torch.vmap ({reason})")
    return Probe(size)
