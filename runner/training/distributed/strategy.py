"""How an update is divided among processes. This base class is for a single process.

ddp.py and fsdp.py override it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from runner.base.metrics import Totals
from runner.tasks import BatchResult
from runner.training.checkpoint import files
from runner.training.devices import map_tensors
from runner.training.distributed.process_group import Processes

T = TypeVar("T")

Scored = tuple[BatchResult, Totals]
# Takes a batch's index and the batch, and calls the task.
Score = Callable[[int, Any], Scored]


class Pass(NamedTuple):
    """A batch after its forward pass. Run its backward pass before asking for the next."""

    # None if there is nothing to go back through.
    loss_sum: Tensor | None
    # What the summed loss of all batches so far is divided by: their count or, where torch
    # averages each batch's gradients over the processes, the mean of their counts.
    divisor: Any
    # The totals so far. In the last pass they cover every process.
    totals: Totals


class Strategy:
    def __init__(self, processes: Processes) -> None:
        self.processes = processes

    def passes(self, batches: Sequence[Any], score: Score) -> Iterator[Pass]:
        """Run the forward pass of each batch of one update."""
        totals = Totals()
        for index, batch in enumerate(batches):
            result, scores = score(index, batch)
            totals.add(scores)
            yield Pass(result.loss_sum if has_items(scores) else None, totals.count, totals)

    def evaluations(self, batches: Iterable[Any], score: Score) -> Iterator[Scored]:
        return (score(index, batch) for index, batch in enumerate(batches))

    def call(self, work: Callable[[], T]) -> T:
        """Run `work`, which calls the model. Every process must do so."""
        return work()

    def gradients(self, parameters: Sequence[nn.Parameter]) -> list[Tensor]:
        """The gradients, or this process's shards of them."""
        return [p.grad for p in parameters if p.grad is not None]

    def norm(self, gradients: list[Tensor]) -> Tensor:
        """What clip_grad_norm_ computes, without its sorting by device on every update."""
        norms = torch._foreach_norm(list(map(_values, gradients)))
        norm: Tensor = torch.linalg.vector_norm(torch.stack(norms))
        return norm

    def nonzero_share(self, gradients: list[Tensor]) -> Any:
        """The share of the gradients' entries that are not zero. It is equal on all processes."""
        counts = torch.stack([_values(gradient).count_nonzero() for gradient in gradients])
        return counts.sum().double() / max(1, sum(map(torch.numel, gradients)))

    def full_state_dict(self, weights: dict[str, Any]) -> dict[str, Any]:
        """The weights for model.pt: unsharded, and on rank 0's CPU."""
        whole = self.processes.rank == 0
        return map_tensors(lambda tensor: tensor.to("cpu"), weights) if whole else {}

    def write(self, folder: Path, state: Mapping[str, Any]) -> None:
        files.save(folder, state)

    def read(self, path: Path) -> dict[str, Any]:
        """Read a checkpoint on rank 0 and send it, since other nodes may not see its disk."""
        return self.processes.load_on_rank_zero(lambda: files.read_with_shards(path))


class CallWrapper(nn.Module):
    """The module that DDP and FSDP wrap. Its forward runs the task on the unwrapped model.

    So a task may call any of the model's methods or submodules.
    """

    def __init__(self, held: nn.Module) -> None:
        super().__init__()
        self.held = held

    def forward(self, work: Callable[[], T]) -> T:
        return work()


def _values(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def has_items(scores: Totals) -> bool:
    """Whether a batch has a counted item, as far as is known without waiting for the device."""
    return isinstance(scores.count, Tensor) or bool(scores.count)


def keep_dense(parameter: Tensor) -> None:
    """An embedding's gradient may be sparse, which neither NCCL nor `fully_shard` takes."""

    def densify(tensor: Tensor) -> None:
        if tensor.grad is not None and tensor.grad.is_sparse:
            tensor.grad = tensor.grad.to_dense()

    if parameter.ndim == 2:
        parameter.register_post_accumulate_grad_hook(densify)
