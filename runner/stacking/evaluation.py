"""Evaluating some of a stack's rows."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from runner.base.metrics import Totals
from runner.base.seeding import reseed
from runner.config.job import Job
from runner.data.splits import Data
from runner.stacking.cuda_graph import restored
from runner.stacking.evaluation_replay import EvaluationReplays
from runner.stacking.model import StackedModel, row_totals
from runner.training.batch_norm import recomputed_statistics, training_norms
from runner.training.batch_results import evaluating
from runner.training.distributed.process_group import Processes
from runner.training.eval_metrics import EvalMetrics


def evaluate_rows(
    stack: StackedModel,
    groups: Sequence[list[int]],
    wanted: Collection[int],
    batches: Iterable[Any],
    job: Job,
    replays: EvaluationReplays | None,
) -> dict[int, Totals]:
    """The totals of the `wanted` rows. Each group of rows is scored in one call."""
    placement, predict = stack.placement, bool(job.metrics)
    metrics = {row: EvalMetrics(job) for row in wanted}
    parts = [(rows, [tensor[rows] for tensor in stack.tensors], Totals()) for rows in groups]
    with evaluating(stack.model):
        for index, batch in enumerate(map(placement.batch, batches)):
            for rows, tensors, totals in parts:
                if not (scores := replays.score(tensors, batch) if replays else None):
                    reseed("evaluation", index, 0, device=placement.device)
                    scores = stack.score(tensors, batch, False, predict)
                count, sums, outputs = scores
                totals.add(row_totals(count, sums))
                for place, row in enumerate(rows if predict else ()):
                    if row in wanted:
                        metrics[row].add(*[each[place] for each in outputs] or (None, None))

    found = {}
    for rows, tensors, totals in parts:
        table = torch.stack([totals.count, *totals.sums.values()], dim=1).tolist()
        for place, row in enumerate(rows):
            if row in wanted:
                total, *values = table[place]
                own = Totals(total, dict(zip(totals.sums, values, strict=True)))
                found[row] = metrics[row].compute(own, Processes())
                # A model may write to its buffers while it is evaluated.
                for other, copy in zip(stack.others, tensors[len(stack.shapes) :], strict=True):
                    other[row].copy_(copy[place])
    return found


@contextmanager
def statistics_of_averages(
    stack: StackedModel, rows: Iterable[int], job: Job, data: Data
) -> Iterator[None]:
    """Meanwhile these rows have the batch-norm statistics that belong to their averaged weights.

    They are found row by row, since batch norm reads the count of a cumulative mean in Python.
    """

    def forward(batch: Any) -> None:
        with stack.placement.autocast():
            stack.task(stack.model, stack.placement.batch(batch))

    wanted = stack.averages and job.trainer.recompute_batch_norm
    norms = training_norms(stack.model) if wanted else []
    statistics = [stack.stacked(buffer) for norm in norms for buffer in norm.buffers()]
    with restored(statistics):
        for row in rows if statistics else ():
            stack.row_to_model(row)
            with recomputed_statistics(stack.model, data.train, job.trainer.batch_size, forward):
                stack.model_to_row(row)
        yield
