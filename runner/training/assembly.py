"""Building a run's model, task, optimizers and callbacks from their targets."""

import math
from collections import deque
from typing import Any

import numpy as np
import torch

from runner.base import console
from runner.base.errors import ConfigError
from runner.base.seeding import reseed
from runner.config.job import Job
from runner.data.splits import Data
from runner.optim.param_groups import build_optimizers
from runner.schema import targets
from runner.tasks import Task, regression
from runner.training.callbacks import Callbacks
from runner.training.devices import Placement
from runner.training.processes import Processes
from runner.training.weights import Weights

FROM_DATA = ("input_shape", "num_classes")
_OF_EVERY_MODULE = vars(torch.nn.Module()).keys() - {"training"}


class Learner:
    """The parts that an update works with."""

    def __init__(self, job: Job, data: Data, placement: Placement, processes: Processes) -> None:
        self.job, self.placement, self.processes = job, placement, processes
        self.model = model = placement.module(build_model(job, data))
        self.task = task = build_task(job, placement)
        if isinstance(task, torch.nn.Module) and any(p.requires_grad for p in task.parameters()):
            console.warn(
                f"{job.task} has parameters, and only the model's are trained.\n"
                "Move them into the model, or freeze them."
            )
        self.optimizers, self.callbacks = build_optimizers(job, model), Callbacks(job.callbacks)
        self.forward: Any = torch.compile(model) if job.trainer.compile else model
        fp16 = placement.precision == "fp16"
        self.scaler = torch.GradScaler(placement.device.type) if fp16 else None
        self.weights = Weights(model, job.trainer.save == "trainable")
        # Whether an update can be left to run on the device, without the host reading anything.
        self.deferred = placement.runs_ahead and self.optimizers.fused and not job.callbacks

    def unsaved_state(self) -> list[Any]:
        """What no checkpoint holds, as far as it shows: if this changes, a fork would lose it."""
        found: list[Any] = [parameter.requires_grad for parameter in self.model.parameters()]
        for owner in (*self.model.modules(), self.task, *self.callbacks.stateless):
            values = dict(getattr(owner, "__dict__", {}))
            if isinstance(owner, torch.nn.Module):
                values = {name: values[name] for name in values.keys() - _OF_EVERY_MODULE}
                unsaved = owner._non_persistent_buffers_set if owner is not self.task else None
                values |= {
                    k: v for k, v in owner._buffers.items() if unsaved is None or k in unsaved
                }
            found.append(_fingerprint(values))
        return found


def _fingerprint(value: Any, depth: int = 4) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if isinstance(value, dict) and depth:
        return {key: _fingerprint(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | deque) and depth:
        return [_fingerprint(item, depth - 1) for item in value]
    return repr(value) if isinstance(value, int | float | str | None) else id(value)


def build_task(job: Job, placement: Placement) -> Task:
    reseed("parts", job.seed, device=placement.device)
    task: Task = targets.function(job.task, arguments=2)
    if isinstance(task, torch.nn.Module):
        placement.module(task)
    return task


def build_model(job: Job, data: Data) -> torch.nn.Module:
    part = job.model
    named = targets.parameters(part) or {}
    facts = {k: _fact(k, job, data) for k in FROM_DATA if k in named and k not in part.keys}
    # On the CPU, so that a seed gives the same weights on every device.
    reseed("weights", job.seed)
    model = targets.bind(part, **facts)()
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(
            f"{part} returned a {type(model).__name__}.", "It must return a torch.nn.Module."
        )
    # Pretrained models arrive in eval mode. One that is mixed was set so on purpose.
    return model if model.training else model.train()


def _fact(key: str, job: Job, data: Data) -> Any:
    """`input_shape`, or `num_classes`: for targets that are not classes, their size."""
    if key == "input_shape":
        return tuple(data.example(0, key).shape)
    target = data.example(1, key)
    if job.task.built_in is regression or target.is_floating_point():
        return math.prod(target.shape)
    return data.num_classes
