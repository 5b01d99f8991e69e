"""The eager engine: each run's model and optimizers, called as in any PyTorch loop."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from runner.config.settings import Settings as RunSettings
from runner.metrics import Totals
from runner.schedules.bundle import Settings
from runner.seeding import reseed
from runner.tasks import BatchResult
from runner.training.assembly import Assembly
from runner.training.callbacks import Context
from runner.training.devices import Placement, map_tensors, tensors_in
from runner.training.engine import Batches, Outcome
from runner.training.processes import Processes
from runner.training.scoring import evaluating, fetched, number, totals_of
from runner.training.weights import Weights

_UPDATES_PER_FETCH = 50
_BATCH_OF_ONE = (
    "Batch norm got a batch of one example, perhaps an epoch's last. "
    "Choose a trainer.batch_size that leaves more."
)


class Learner:
    """One run's model, task, optimizers and callbacks."""

    def __init__(
        self, parts: Assembly, settings: RunSettings, placement: Placement, processes: Processes
    ) -> None:
        self.parts, self._placement, self._processes = parts, placement, processes
        self._model, self._optimizers = parts.model, parts.optimizers
        self._forward: Any = torch.compile(parts.model) if settings.trainer.compile else parts.model
        self._seed, self._clip = settings.seed, settings.trainer.clip_grad_norm
        fp16 = placement.precision == "fp16"
        self._scaler = torch.GradScaler(placement.device.type) if fp16 else None
        self._weights = Weights(parts.model, settings.trainer.save == "trainable")
        # Whether an update can be left to run on the device, without the host reading anything.
        self.deferred = placement.runs_ahead and parts.optimizers.fused and not settings.callbacks
        processes.broadcast(p for p in parts.model.parameters() if not is_lazy(p))

    def update(self, batches: Sequence[Any], step: int, epoch: int, settings: Settings) -> Outcome:
        rates = self._optimizers.prepare(settings)
        self._context = context = Context(self._model, rates["lr"], step, epoch)
        parameters, device = self._optimizers.parameters, self._placement.device
        totals = self._processes.combine(self._accumulate(batches, step), parameters, device)
        outcome = Outcome(
            rates, totals if self.deferred else fetched(totals), logged=context.logged
        )
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not gradients or (not self.deferred and not outcome.totals.count):
            return outcome

        if self._scaler:
            outcome.loss_scale = self._scaler.scale(torch.ones((), device=device))
            self._scaler.unscale_(self._optimizers)  # type: ignore[arg-type]
            self._scaler.update()
        outcome.grad_norm = norm = _norm(gradients)
        if self._clip:
            _multiply(gradients, (self._clip / (norm + 1e-6)).clamp(max=1))
        if self.deferred:
            self._optimizers.step(unless=(~norm.isfinite() | (totals.count == 0)).float())
            return outcome

        outcome.grad_norm, outcome.loss_scale = number(norm), number(outcome.loss_scale)
        if outcome.finite:
            returned = self.parts.callbacks.before_optimize(context)
            self._optimizers.step()
            if context.lr is None:
                rates.update(self._optimizers.chosen_rates())
                self._context = context = replace(context, lr=rates["lr"])
            elif None in rates.values():
                rates.update(self._optimizers.chosen_rates())
            self.parts.callbacks.after_optimize(context, returned)
            self._weights.require_still_frozen()
        return outcome

    def _accumulate(self, batches: Sequence[Any], step: int) -> Totals:
        """Leave in `.grad` the gradient of the mean loss over all the batches' counted items."""
        totals = Totals()
        for index, batch in enumerate(batches):
            place = (self._seed, step, index, self._processes.rank)
            reseed("dropout", *place, device=self._placement.device)
            result, scores = self._score(batch, self.deferred)
            before = totals.count
            totals.add(scores)
            count = totals.count
            if isinstance(count, torch.Tensor):
                count = count.where(count > 0, 1.0)
            elif not scores.count:
                continue
            # A running mean. The total count is not known until the last batch,
            # and a summed loss would overflow fp16.
            if index:
                earlier = [p.grad for p in self._optimizers.parameters if p.grad is not None]
                _multiply(earlier, before / count)
            if self._scaler or isinstance(count, torch.Tensor):
                loss = result.loss_sum / count
                (self._scaler.scale(loss) if self._scaler else loss).backward()
            else:
                # The same gradient, without a division for autograd to go back through.
                result.loss_sum.backward(torch.full_like(result.loss_sum, 1 / count))
        return totals

    def end_epoch(self) -> Mapping[str, float]:
        context = replace(self._context, logged={})
        reseed("end of epoch", self._seed, context.step, device=self._placement.device)
        self.parts.callbacks.after_epoch(context)
        return context.logged

    def evaluate(self, batches: Iterable[Any]) -> Totals:
        totals, device = Totals(), self._placement.device
        # Each process keeps its own batch-norm statistics, and rank 0's are the ones saved.
        self._processes.broadcast(self._model.buffers())
        with evaluating(self._model), self._optimizers.evaluating():
            for index, batch in enumerate(batches):
                reseed("evaluation", index, self._processes.rank, device=device)
                totals.add(self._score(batch, self._placement.runs_ahead)[1])
        return fetched(self._processes.combine(totals, [], device))

    def _score(self, batch: Any, on_device: bool) -> tuple[BatchResult, Totals]:
        batch = self._placement.batch(batch)
        try:
            with self._placement.autocast():
                result = self.parts.task(self._forward, batch)
        except ValueError as error:
            if "more than 1 value per channel" in str(error):
                error.add_note(_BATCH_OF_ONE)
            raise
        return result, totals_of(result, on_device)

    def weights(self) -> dict[str, Any]:
        with self._optimizers.evaluating():
            weights = self._weights.export()
            return deepcopy(weights) if self._optimizers.has_modes else weights

    def export(self) -> dict[str, Any]:
        return {
            "model": self.weights(),
            "training_weights": self._optimizers.training_weights(),
            "optimizers": self._optimizers.state_dict(),
            "scaler": self._scaler.state_dict() if self._scaler else {},
            "callbacks": self.parts.callbacks.state_dict(),
        }

    def load(self, state: Mapping[str, Any]) -> None:
        self._weights.load(state["model"])
        self._optimizers.restore(state["training_weights"])
        self._optimizers.load_state_dict(state["optimizers"])
        if self._scaler and state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self.parts.callbacks.load_state_dict(state["callbacks"], self._placement.device)


class EagerEngine:
    def __init__(self, learners: Sequence[Learner]) -> None:
        self._learners = learners
        self.lag = _UPDATES_PER_FETCH if all(learner.deferred for learner in learners) else 1
        self._pending: list[dict[int, Outcome]] = []

    def update(
        self, batches: Sequence[Any], step: int, epoch: int, settings: Mapping[int, Settings]
    ) -> None:
        self._pending.append(
            {s: self._learners[s].update(batches, step, epoch, own) for s, own in settings.items()}
        )

    def fetch(self) -> list[dict[int, Outcome]]:
        pending, self._pending = self._pending, []
        if any(learner.deferred for learner in self._learners):
            _to_host([outcome for outcomes in pending for outcome in outcomes.values()])
        return pending

    def end_epoch(self, slot: int) -> Mapping[str, float]:
        return self._learners[slot].end_epoch()

    def evaluate(self, batches: Batches, slots: Iterable[int]) -> dict[int, Totals]:
        return {slot: self._learners[slot].evaluate(batches()) for slot in slots}

    def weights(self, slot: int) -> dict[str, Any]:
        return self._learners[slot].weights()

    def export(self, slot: int) -> dict[str, Any]:
        return self._learners[slot].export()

    def load(self, slot: int, state: Mapping[str, Any]) -> None:
        self._learners[slot].load(state)


def _to_host(outcomes: Sequence[Outcome]) -> None:
    """Replace every tensor by its value, in one transfer."""
    numbers = [(o.totals.count, o.totals.sums, o.grad_norm, o.loss_scale) for o in outcomes]
    tensors = tensors_in(numbers)
    # A task may make some of its numbers on the CPU.
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), "cpu")
    moved = [tensor.to(device, torch.float64) for tensor in tensors]
    values = iter(torch.stack(moved).tolist() if moved else ())
    for o, plain in zip(outcomes, map_tensors(lambda _: next(values), numbers), strict=True):
        o.totals.count, o.totals.sums, o.grad_norm, o.loss_scale = plain


def _norm(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    """What torch's clip_grad_norm_ computes, without its sorting by device on every update."""
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    norm: torch.Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense)))
    return norm


def _multiply(gradients: list[torch.Tensor], factor: Any) -> None:
    for gradient in gradients:
        gradient.mul_(factor)
