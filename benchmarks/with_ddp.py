"""A plain DistributedDataParallel loop under torchrun, which splits each batch among its ranks."""

import itertools
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.measure import report
from benchmarks.with_plain_torch import evaluate
from benchmarks.workload import Workload, adamw, loss_of


def train(work: Workload, scheduler: str, lr: float, seed: int) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    network, rate, (x, y) = work.network(seed), work.rates(scheduler, lr), work.splits["train"]
    wrapped, optimizer = DistributedDataParallel(network), adamw(network, lr)
    inputs, targets = (tensor.tensor_split(size)[rank] for tensor in work.splits["val"])
    epochs = (work.order(seed, epoch).split(work.batch_size) for epoch in itertools.count())
    start = time.perf_counter()
    for t, batch in zip(range(work.steps), itertools.chain.from_iterable(epochs), strict=False):
        rows = batch.tensor_split(size)[rank]
        optimizer.param_groups[0]["lr"] = rate(t)
        optimizer.zero_grad()
        loss_of(wrapped(x[rows]), y[rows]).backward()
        optimizer.step()
        if (t + 1) % work.eval_every == 0:
            scores = evaluate(network, (inputs, targets), work.batch_size // size)
            dist.all_reduce(torch.tensor(scores))
    seconds = time.perf_counter() - start
    if rank == 0:
        report(evaluate(network, work.splits["test"], work.batch_size)[1], seconds)


if __name__ == "__main__":
    keys = dict(word.split("=", 1) for word in sys.argv[1:])
    dist.init_process_group("gloo")
    work = Workload(keys["model"], int(keys["steps"]), keys["text"])
    train(work, keys["scheduler"], float(keys["lr"]), int(keys["seed"]))
    dist.barrier()
    dist.destroy_process_group()
