"""The eager engine: one run's model and optimizers, called as in any PyTorch loop."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

import torch

from runner.base.metrics import Totals
from runner.base.seeding import reseed
from runner.store.history import Row
from runner.training.batch_norm import recomputed_statistics
from runner.training.batch_results import evaluating, on_host
from runner.training.build_parts import Learner
from runner.training.callbacks import Context
from runner.training.checkpoint import files
from runner.training.devices import map_tensors, tensors_in
from runner.training.distributed.strategy import Scored
from runner.training.engine import Outcome, Step
from runner.training.eval_metrics import EvalMetrics
from runner.training.update import forward, update

_UPDATES_PER_FETCH = 50


class EagerEngine:
    """An `Engine` with a single slot, number 0."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self.model, self.task = learner, learner.model, learner.task
        self.strategy = learner.strategy
        self.max_block_size = _UPDATES_PER_FETCH if learner.deferred else 1
        # Refuse a callback state that cannot be saved now, not minutes into the run.
        files.pack(learner.callbacks.state_dict(), "callbacks")

    def advance(self, block: Iterable[Step]) -> dict[int, list[Outcome]]:
        outcomes, trainer = [], self._learner.job.trainer
        for step in block:
            outcomes.append(update(self._learner, step))
            self._learner.optimizers.update_average(step.number, trainer.ema_bias_correction)
        if self._learner.deferred:
            _to_host(outcomes)
        return {0: outcomes}

    def end_epoch(self, row: Row) -> Mapping[str, float]:
        learner = self._learner
        context = Context(learner.model, row["lr"], row["step"], row["epoch"])
        reseed("end of epoch", learner.job.seed, context.step, device=learner.placement.device)
        learner.callbacks.after_epoch(context)
        return context.logged

    def evaluate(self, batches: Iterable[Any], slots: Sequence[int]) -> dict[int, Totals]:
        learner, totals, metrics = self._learner, Totals(), EvalMetrics(self._learner.job)
        placement, processes = learner.placement, learner.processes

        def score(index: int, batch: Any) -> Scored:
            reseed("evaluation", index, processes.rank, device=placement.device)
            return forward(learner, batch, placement.is_async)

        # Each process keeps its own batch-norm statistics, and rank 0's are the ones saved.
        processes.broadcast(learner.model.buffers())
        with self._averaged(), evaluating(learner.model):
            for result, scores in self.strategy.evaluations(batches, score):
                totals.add(scores)
                metrics.add(result.predictions, result.targets)
        return {0: metrics.compute(processes.total(on_host(totals)), processes)}

    def weights(self, slot: int) -> dict[str, Any]:
        with self._averaged():
            return self._current_weights()

    def _current_weights(self) -> dict[str, Any]:
        weights = self._learner.weights.export()
        return deepcopy(weights) if self._learner.optimizers.has_modes else weights

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        """The model as it is evaluated and saved: with its averaged weights, if it has any."""
        learner, keys = self._learner, self._learner.job.trainer

        def call(batch: Any) -> None:
            self.strategy.call(partial(forward, learner, batch, learner.placement.is_async))

        statistics = recomputed_statistics(self.model, learner.data.train, keys.batch_size, call)
        wanted = learner.optimizers.has_modes and keys.recompute_batch_norm
        with learner.optimizers.evaluating(), statistics if wanted else nullcontext():
            yield

    def load_weights(self, slot: int, weights: dict[str, Any]) -> None:
        self._learner.weights.load(weights)
        self._learner.optimizers.keep_current_weights()

    def export(self, slot: int) -> dict[str, Any]:
        learner = self._learner
        # Without calling the model, since rank 0 may be the only one to write a checkpoint.
        with learner.optimizers.evaluating():
            weights = self._current_weights()
        return {
            "model": weights,
            "training_weights": learner.optimizers.training_weights(),
            "optimizers": learner.optimizers.state_dict(),
            "scaler": learner.scaler.state_dict() if learner.scaler else {},
            "callbacks": learner.callbacks.state_dict(),
        }

    def load(self, slot: int, state: Mapping[str, Any]) -> None:
        learner = self._learner
        learner.weights.load(state["model"])
        learner.optimizers.resume(state["training_weights"])
        learner.optimizers.load_state_dict(state["optimizers"])
        if learner.scaler and state["scaler"]:
            learner.scaler.load_state_dict(state["scaler"])
        learner.callbacks.load_state_dict(state["callbacks"], learner.placement.device)


def _to_host(outcomes: Sequence[Outcome]) -> None:
    """Replace every tensor by its value, in one transfer."""
    numbers = [
        (o.totals.count, o.totals.sums, o.grad_norm, o.loss_scale, o.nonzero_share)
        for o in outcomes
    ]
    tensors = tensors_in(numbers)
    # A task may make some of its numbers on the CPU.
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), "cpu")
    moved = [tensor.to(device, torch.float64) for tensor in tensors]
    values = iter(torch.stack(moved).tolist() if moved else ())
    for o, plain in zip(outcomes, map_tensors(lambda _: next(values), numbers), strict=True):
        o.totals.count, o.totals.sums, o.grad_norm, o.loss_scale, o.nonzero_share = plain
