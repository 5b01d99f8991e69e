"""Building a run's model, task, optimizers and callbacks from their targets."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from runner.base.errors import ConfigError
from runner.base.mutation_check import code_of, generators_of, state_of
from runner.base.seeding import reseed
from runner.config.job import Job
from runner.data.splits import Data
from runner.optim.param_groups import build_optimizers, require_trainable
from runner.schema import targets
from runner.tasks import Task, multilabel, regression
from runner.training.batch_results import EmptyBatchMask, evaluating
from runner.training.callbacks import Callbacks
from runner.training.captured_values import PythonState
from runner.training.checkpoint.model_state import ModelState
from runner.training.devices import Placement
from runner.training.distributed.ddp import DDP
from runner.training.distributed.process_group import Processes
from runner.training.distributed.strategy import Strategy
from runner.training.distributed.torchrun import connect

FROM_DATA = ("input_shape", "num_classes")


class Learner:
    """One run's model, task, optimizers and callbacks, on their device."""

    def __init__(self, job: Job, data: Data, placement: Placement, processes: Processes) -> None:
        self.job, self.placement, self.processes = job, placement, processes
        self.data = data
        self.model = model = build_model(job, data)
        # A model that is to be sharded may not fit on the device whole.
        whole = not job.sharded or any(map(is_lazy, model.parameters()))
        (placement.module if whole else placement.cast)(model)
        self.task = build_task(job, data, placement)
        self.strategy = _distribute(self) if processes.size > 1 else Strategy(processes)
        self.optimizers, self.callbacks = build_optimizers(job, model), Callbacks(job.callbacks)
        self.forward: Any = torch.compile(model) if job.trainer.compile else model
        fp16 = placement.precision == "fp16"
        self.scaler = torch.GradScaler(placement.device.type) if fp16 else None
        self.weights = ModelState(model, job.trainer.save == "trainable")
        # A deferred update is queued on the GPU, and the host reads its results later.
        needs_results = job.callbacks or job.sharded
        self.deferred = placement.is_async and self.optimizers.fused and not needs_results
        # The built-in tasks need no mask: they sum their loss, and never divide by 0.
        several_batches = job.trainer.gradient_accumulation_steps * job.processes > 1
        masked = self.optimizers.parameters if self.deferred and several_batches else []
        self.empty_batch_mask = EmptyBatchMask(
            p for p in masked if not (job.task.built_in or is_lazy(p))
        )

    def watch_unsaved_state(self) -> Callable[[], bool]:
        """Returns a test of whether state that no checkpoint holds has changed since now."""
        owners = [*code_of(self.model, self.task), *self.callbacks.stateless]
        python, before = PythonState(owners, libraries=False), self._unsaved_state()
        return lambda: python.changed() or self._unsaved_state() != before

    def _unsaved_state(self) -> list[Any]:
        owners: list[Any] = [*self.model.modules(), self.task, *self.callbacks.stateless]
        if isinstance(self.task, torch.nn.Module):
            owners += [*self.task.modules(), *self.task.buffers()]
        # These have a `state_dict`, but that seldom includes a generator.
        saving = [self.callbacks, self.optimizers]
        trainable = [parameter.requires_grad for parameter in self.model.parameters()]
        return [trainable, *map(state_of, owners), *map(generators_of, saving)]


def _distribute(learner: Learner) -> Strategy:
    """Wrap the model for several processes, which all start from rank 0's weights."""
    job, model, processes = learner.job, learner.model, connect()
    require_trainable(job, model)
    _initialize_lazy_layers(learner)
    processes.broadcast(model.parameters())
    if not job.sharded:
        return DDP(model, processes)
    # Importing it takes a second.
    from runner.training.distributed.fsdp import FSDP

    return FSDP(model, processes, learner.placement.device)


def _initialize_lazy_layers(learner: Learner) -> None:
    """Call the model once, so that its lazy layers have weights for rank 0 to broadcast."""
    job, model, placement = learner.job, learner.model, learner.placement
    if any(map(is_lazy, model.parameters())):
        batch = placement.batch(first_example(learner.data))
        # Seeded as the first update of a single process is, so the weights are the same.
        reseed("dropout", job.seed, 1, 0, 0, device=placement.device)
        with evaluating(model), placement.autocast():
            learner.task(model, batch)
    if name := next((name for name, p in model.named_parameters() if is_lazy(p)), None):
        raise ConfigError(
            f"{name} is lazy and unused in evaluation, so each process would draw its own.",
            "Give its layer its size.",
        )


def first_example(data: Data) -> Any:
    """A batch of one, to try a model on."""
    return data.train.batch(data.train.rows[:1], "inspect")


def build_task(job: Job, data: Data, placement: Placement) -> Task:
    part = job.task
    if part.built_in and part.keys.get("class_weights") == "balanced":
        counts = class_counts(job, data, "task.class_weights")
        weights = tuple(sum(counts) / (len(counts) * (count or sum(counts))) for count in counts)
        part = replace(part, keys=part.keys | {"class_weights": weights})
    reseed("parts", job.seed, device=placement.device)
    task: Task = targets.function(part, arguments=2)
    if isinstance(task, torch.nn.Module):
        placement.module(task)
    return task


def class_counts(job: Job, data: Data, key: str) -> list[int]:
    """The training examples in each class. `key` names the setting to blame in an error."""
    targets = data.train.targets
    if targets.is_floating_point():
        raise ConfigError(f"{key}=balanced needs classes as targets.", "Leave it out.")
    classes = job.model.keys.get("num_classes") or _infer_from_data("num_classes", job, data)
    counted = targets[(targets != job.ignored_target) & (targets >= 0)]
    counts: list[int] = counted.long().bincount(minlength=classes).tolist()
    if empty := [n for n, count in enumerate(counts) if not count and n != job.ignored_target]:
        raise ConfigError(
            f"{key}=balanced, but the class {empty[0]} has no training example.",
            "Add some, or number the classes from 0 with no gap.",
        )
    return counts


def build_model(job: Job, data: Data) -> torch.nn.Module:
    part = job.model
    named = targets.parameters(part) or {}
    inferred = {
        k: _infer_from_data(k, job, data) for k in FROM_DATA if k in named and k not in part.keys
    }
    # On the CPU, so that a seed gives the same weights on every device.
    reseed("weights", job.seed)
    model = targets.bind(part, **inferred)()
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(
            f"{part} returned a {type(model).__name__}.", "It must return a torch.nn.Module."
        )
    # Pretrained models arrive in eval mode. One that is mixed was set so on purpose.
    return model if model.training else model.train()


def _infer_from_data(key: str, job: Job, data: Data) -> Any:
    """`input_shape` or `num_classes`. For regression, the latter is the size of a target."""
    if key == "input_shape":
        return tuple(data.example(0, key).shape)
    if names := data.label_names:
        return len(names)
    target = data.example(1, key)
    if job.task.built_in in (regression, multilabel) or target.is_floating_point():
        return math.prod(target.shape)
    # In a language model the ignored token can be an input, so it counts as a class.
    ignored = set() if job.ignored_target >= 0 and holds_tokens(data) else {job.ignored_target}
    return 1 + int(max(data.labels - ignored, default=0))


def holds_tokens(data: Data) -> bool:
    """Whether an example is a language model's: a row of token ids, with a target for each."""
    target = data.example(1, "num_classes")
    if target.ndim != 1:
        return False
    inputs = data.example(0, "num_classes")
    return inputs.shape == target.shape and not inputs.is_floating_point()
