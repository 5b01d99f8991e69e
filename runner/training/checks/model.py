"""Checks that need the built model, made before its first update."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from fnmatch import filter as matching
from itertools import islice

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from runner.base.errors import ConfigError
from runner.config.job import Job
from runner.data.batch_loader import BatchLoader
from runner.data.splits import Data
from runner.tasks import Task
from runner.training.batch_norm import training_norms
from runner.training.batch_results import evaluating
from runner.training.build_parts import first_example
from runner.training.devices import Placement
from runner.training.early_stopping import require_monitor_among
from runner.training.engine import Engine


def model_warnings(job: Job, model: nn.Module, task: Task) -> Iterator[str]:
    if isinstance(task, nn.Module) and any(p.requires_grad for p in task.parameters()):
        yield (
            f"{job.task} has parameters, and only the model's are trained.\n"
            "Move them into the model, or freeze them."
        )
    if job.task.built_in and hasattr(model, "training_step"):
        yield (
            f"{job.model} has a training_step, which is not called: {job.task} scores its forward."
            "\nFor its own loss, write a task (task._target_=...)."
        )
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for group in job.param_groups.values():
        for pattern in group.keys.match:
            if not matching(names, pattern):
                yield f"{group.path}.match holds {pattern}, which matches no parameter."


def check_batch_norm(job: Job, engine: Engine, data: Data, placement: Placement) -> None:
    """Refuse a batch of one example if batch norm would get one value for each channel."""
    model = engine.model
    norms = training_norms(model)
    size, timeline = job.trainer.batch_size, job.timeline
    last = timeline.examples % timeline.examples_per_update
    shares = {last // job.processes, -(-last // job.processes)}
    short = job.updates >= timeline.steps_per_epoch and any(n % size == 1 for n in shares)
    # A call would give lazy layers other weights than the first update does.
    if not (norms and (size == 1 or short)) or any(map(is_lazy, model.parameters())):
        return
    if size == 1:
        cause, fix = "trainer.batch_size is 1", "Raise it."
    else:
        cause = f"the last batch of an epoch of {timeline.examples:,} examples has one"
        fix = "Add trainer.drop_last=true, or choose another trainer.batch_size."

    def check(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if inputs and inputs[0].numel() == inputs[0].shape[1]:
            raise ConfigError(f"Batch norm needs two examples in a batch, and {cause}.", fix)

    batch = placement.batch(first_example(data))
    with ExitStack() as hooks, evaluating(model), placement.autocast():
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(check))
        engine.strategy.call(lambda: engine.task(model, batch))


def sanity_check_evaluation(
    job: Job, engine: Engine, loader: BatchLoader, slots: Sequence[int]
) -> None:
    """Evaluate two batches, so that a metric or a monitor that cannot work fails at once.

    In every slot, as for each run alone: a model may write to its buffers while it is evaluated.
    """
    split = loader.data.val or loader.data.test
    needed = job.metrics or job.trainer.watches
    if not (split and needed) or any(map(is_lazy, engine.model.parameters())):
        return
    with closing(loader.held_out(split)) as batches:
        totals = engine.evaluate(islice(batches, 2), slots)[slots[0]]
    # A callback may log anything, and a task other things while it trains.
    if not job.callbacks and not job.trainer.monitor.startswith("train/"):
        require_monitor_among(job.trainer, totals.means("val/"))
