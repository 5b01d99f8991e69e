"""`trainer.parallel=ddp`: each process has the whole model, under DistributedDataParallel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any
from weakref import WeakMethod

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from runner.base.metrics import Totals
from runner.training.batch_results import one_if_zero
from runner.training.distributed.strategy import (
    CallWrapper,
    Pass,
    Score,
    Strategy,
    has_items,
    keep_dense,
)
from runner.training.distributed.torchrun import TorchrunProcesses


class DDP(Strategy):
    """Gradients are averaged once an update, during the backward pass of its last batch."""

    processes: TorchrunProcesses

    def __init__(self, model: nn.Module, processes: TorchrunProcesses) -> None:
        super().__init__(processes)
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # This parameter is part of every loss, so that a process with an empty batch has something
        # to run a backward pass on.
        self._dummy = nn.Parameter(trainable[0].new_zeros(()).real.clone())
        self._group = processes.group(self._dummy.device)
        self._ddp = DistributedDataParallel(
            CallWrapper(nn.ParameterList([*trainable, self._dummy])),
            process_group=self._group,
            find_unused_parameters=True,
            init_sync=False,
        )
        # A weak reference, since torch holds the hook where Python cannot collect a cycle.
        average = WeakMethod(self._average)
        self._ddp.register_comm_hook(None, lambda state, bucket: average()(state, bucket))  # type: ignore[misc]
        for parameter in trainable:
            keep_dense(parameter)

    def passes(self, batches: Sequence[Any], score: Score) -> Iterator[Pass]:
        totals, last = Totals(), max(0, len(batches) - 1)

        def loss_of(index: int) -> Tensor:
            if not batches:
                return self._zero_loss()
            result, scores = score(index, batches[index])
            totals.add(scores)
            if not has_items(scores):
                return self._zero_loss()
            if index == last and _may_reenter(result.loss_sum):
                late.enter_context(self._ddp.no_sync())
            # A loss without a gradient must fail, as it does on one process.
            loss_sum = result.loss_sum
            return loss_sum + self._zero_loss() if loss_sum.requires_grad else loss_sum

        with self._ddp.no_sync():
            for index in range(last):
                yield Pass(self._ddp(partial(loss_of, index)), totals.count, totals)
        with ExitStack() as late:
            loss_sum = self._ddp(partial(loss_of, last))
            overlaps = self._ddp.require_backward_grad_sync
        # The counts travel while the backward pass begins.
        self._own_totals, self._all_totals = totals, cache(self._start_sum(totals))
        self.processes.in_collective = True
        yield Pass(loss_sum, totals.count, totals)
        if not overlaps:
            self._ddp(self._zero_loss).backward()
        self.processes.in_collective = False
        yield Pass(None, totals.count, self._all_totals())

    def _zero_loss(self) -> Tensor:
        return self._dummy * 0

    def _average(self, _: None, bucket: Any) -> Future[Tensor]:
        """DDP's communication hook: average a bucket, weighting each process by its count."""
        count = one_if_zero(self._all_totals().count)
        weighed = bucket.buffer().mul_(self._own_totals.count / count)
        summing: Any = dist.all_reduce(weighed, group=self._group, async_op=True)
        return summing.get_future().then(lambda done: done.value()[0])  # type: ignore[no-any-return]

    def _start_sum(self, totals: Totals) -> Callable[[], Totals]:
        """Start summing the totals over processes, and return a function that waits for the sum.

        Numbers that are on a GPU stay there.
        """
        on_device = any(isinstance(v, Tensor) for v in (totals.count, *totals.sums.values()))
        receive = self.processes.start_all_gather(
            (list(totals.sums), None if on_device else totals)
        )

        def whole() -> Totals:
            messages, summed = receive(), Totals()
            if len(plain := [each for _, each in messages if each]) == len(messages):
                for each in plain:
                    summed.add(each)
                return summed
            # A process whose share was empty knows no metric's name.
            names = list(dict.fromkeys(name for listed, _ in messages for name in listed))
            zero = self._dummy.new_zeros((), dtype=torch.float64)
            values = [totals.count, *(totals.sums.get(name, 0.0) for name in names)]
            dist.all_reduce(sums := torch.stack([zero + v for v in values]), group=self._group)
            count, *rest = sums.unbind()
            return Totals(count, dict(zip(names, rest, strict=True)))

        return whole


def _may_reenter(loss: Tensor) -> bool:
    """Whether the graph has a custom `autograd.Function`, which may run its own backward pass.

    Reentrant checkpointing does. That hides parameters from DDP, so the gradients can be averaged
    only after the backward pass.
    """
    seen: set[Any] = set()
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    written = (type(node).__name__ for node in seen if isinstance(node, BackwardCFunction))
    return any(name != "CompiledFunctionBackward" for name in written)
