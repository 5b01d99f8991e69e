"""The eager engine: each run's model and optimizer, called as in any PyTorch loop."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from runner.config.settings import Settings
from runner.errors import ConfigError
from runner.metrics import Totals
from runner.optim.rates import RateSetter
from runner.seeding import reseed
from runner.tasks import BatchResult
from runner.training.assembly import Assembly
from runner.training.callbacks import Context
from runner.training.devices import Placement
from runner.training.engine import Batches, Outcome
from runner.training.processes import Processes
from runner.training.weights import Weights


class Learner:
    """One run's model, task, optimizer and callbacks."""

    def __init__(
        self, parts: Assembly, settings: Settings, placement: Placement, processes: Processes
    ) -> None:
        self.model, self._task = parts.model, parts.task
        self._optimizer, self._callbacks = parts.optimizer, parts.callbacks
        self._seed, self._clip = settings.seed, settings.trainer.clip_grad_norm
        self._placement, self._processes = placement, processes
        self._parameters = [p for group in self._optimizer.param_groups for p in group["params"]]
        self._set_rate = RateSetter(self._optimizer, settings.lr, settings.optimizer.keys)
        self._scaler = torch.GradScaler(
            placement.device.type, enabled=placement.precision == "fp16"
        )
        self.weights = Weights(self.model, settings.trainer.save == "trainable")

    def update(self, batches: Sequence[Any], step: int, epoch: int, rate: float) -> Outcome:
        self._context = context = Context(self.model, rate, step, epoch)
        self._set_rate(rate)
        self._optimizer.zero_grad()
        mine = self._accumulate(batches, step)
        totals = self._processes.sum(mine)
        if not totals.count:
            return Outcome(totals, grad_norm=0.0)
        self._processes.average_gradients(self._parameters, mine.count / totals.count)

        self._scaler.unscale_(self._optimizer)
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(
            [g.coalesce().values() if g.is_sparse else g for g in gradients]
        )
        grad_norm = norm.item()
        if not (totals.finite and math.isfinite(grad_norm)):
            # An overflow that a smaller loss scale may cure is no divergence.
            skipped = totals.finite and self._scaler.get_scale() > 1
            self._scaler.update()
            return Outcome(totals, grad_norm, diverged=not skipped, skipped=skipped)
        if self._clip:
            factor = (self._clip / (norm + 1e-6)).clamp(max=1)
            for gradient in gradients:
                gradient.mul_(factor)

        returned = self._callbacks.before_optimize(context)
        self._optimizer.step()
        self._scaler.update()
        self._callbacks.after_optimize(context, returned)
        return Outcome(totals, grad_norm, logged=context.logged)

    def _accumulate(self, batches: Sequence[Any], step: int) -> Totals:
        """Leave in `.grad` the gradient of the mean loss over all the batches' counted items."""
        totals = Totals()
        for index, batch in enumerate(batches):
            place = (self._seed, step, index, self._processes.rank)
            reseed("dropout", *place, device=self._placement.device)
            result, scores = self._score(batch)
            before = totals.count
            totals.add(scores)
            if not scores.count:
                continue
            # A running mean. The total count is not known until the last batch,
            # and a summed loss would overflow fp16.
            for parameter in self._parameters if before else ():
                if parameter.grad is not None:
                    parameter.grad.mul_(before / totals.count)
            self._scaler.scale(result.loss_sum / totals.count).backward()
        return totals

    def end_epoch(self) -> Mapping[str, float]:
        last = self._context
        context = Context(self.model, last.lr, last.step, last.epoch)
        reseed("end of epoch", self._seed, last.step, device=self._placement.device)
        self._callbacks.after_epoch(context)
        return context.logged

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Any]) -> Totals:
        # Each module's own flag: a frozen backbone may be kept in eval mode while training.
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        totals = Totals()
        for index, batch in enumerate(batches):
            reseed("evaluation", index, self._processes.rank, device=self._placement.device)
            totals.add(self._score(batch)[1])
        self.model.train()
        for module, training in modes.items():
            module.training = training
        return self._processes.sum(totals)

    def _score(self, batch: Any) -> tuple[BatchResult, Totals]:
        batch = self._placement.batch(batch)
        with self._placement.autocast():
            result = self._task(self.model, batch)
        return result, _totals(result)

    def export(self) -> dict[str, Any]:
        return {
            "model": self.weights.export(),
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "callbacks": self._callbacks.state_dict(),
        }

    def load(self, state: Mapping[str, Any]) -> None:
        self.weights.load(state["model"])
        self._set_rate.load_optimizer(state["optimizer"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self._callbacks.load_state_dict(state["callbacks"])


class EagerEngine:
    def __init__(self, learners: Sequence[Learner]) -> None:
        self._learners = learners

    def update(
        self, batches: Sequence[Any], step: int, epoch: int, rates: Mapping[int, float]
    ) -> dict[int, Outcome]:
        return {s: self._learners[s].update(batches, step, epoch, r) for s, r in rates.items()}

    def end_epoch(self, slot: int) -> Mapping[str, float]:
        return self._learners[slot].end_epoch()

    def evaluate(self, batches: Batches, slots: Sequence[int]) -> dict[int, Totals]:
        return {slot: self._learners[slot].evaluate(batches()) for slot in slots}

    def weights(self, slot: int) -> dict[str, Any]:
        return self._learners[slot].weights.export()

    def export(self, slot: int) -> dict[str, Any]:
        return self._learners[slot].export()

    def load(self, slot: int, state: Mapping[str, Any]) -> None:
        self._learners[slot].load(state)


def _totals(result: Any) -> Totals:
    fix = "Return runner.BatchResult(loss_sum, count, metrics), each sum a single number."
    if not isinstance(result, BatchResult):
        raise ConfigError(f"The task returned a {type(result).__name__}.", fix)
    for name in result.metrics:
        if name in ("loss", "grad_norm", "skipped") or name.startswith("cur_"):
            raise ConfigError(
                f"The task has a metric named {name}, a name that the runner uses.", "Rename it."
            )
    sums = {"loss": result.loss_sum, **result.metrics}
    for name, value in (*sums.items(), ("count", result.count)):
        if isinstance(value, torch.Tensor) and value.numel() != 1:
            raise ConfigError(f"The task's {name} has shape {tuple(value.shape)}.", fix)
    count = _number(result.count)
    if not 0 <= count < math.inf:
        raise ConfigError(f"The task's count is {count:g}.", "It is the number of items scored.")
    # A mean over no items is NaN, and so is a sum made from one.
    return Totals(count, {name: _number(value) if count else 0.0 for name, value in sums.items()})


def _number(value: float | torch.Tensor) -> float:
    return float(value.item() if isinstance(value, torch.Tensor) else value)
