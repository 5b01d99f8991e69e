"""One update of one run: forward, backward, clip, step."""

from dataclasses import replace
from typing import Any

import torch

from runner.base.metrics import Totals
from runner.base.seeding import reseed
from runner.tasks import BatchResult
from runner.training.assembly import Learner
from runner.training.callbacks import Context
from runner.training.engine import Outcome, Step
from runner.training.scoring import fetched, number, totals_of


def update(learner: Learner, step: Step) -> Outcome:
    """One step of the optimizer on the mean loss of all counted items.

    If the learner is `deferred`, the numbers stay on the device, and nothing here waits for them.
    """
    job, optimizers, scaler = learner.job, learner.optimizers, learner.scaler
    device, deferred = learner.placement.device, learner.deferred
    rates = optimizers.prepare(step.rates[0])

    # Forward and backward, a batch at a time. Then the mean over all processes.
    totals = Totals()
    for index, batch in enumerate(step.batches):
        reseed("dropout", job.seed, step.number, index, learner.processes.rank, device=device)
        result, scores = forward(learner, batch, on_device=deferred)
        counted_before = totals.count
        totals.add(scores)
        if isinstance(totals.count, torch.Tensor) or scores.count:
            _backward(learner, result.loss_sum, counted_before, totals.count)
    totals = learner.processes.combine(totals, optimizers.parameters, device)
    outcome = Outcome(rates, totals if deferred else fetched(totals))
    gradients = _gradients(learner)
    if not gradients or not (deferred or outcome.totals.count):
        return outcome

    # Clip, after taking fp16's loss scale out again.
    if scaler:
        outcome.loss_scale = scaler.scale(torch.ones((), device=device))
        scaler.unscale_(optimizers)  # type: ignore[arg-type]
        scaler.update()
    outcome.grad_norm = norm = _norm(gradients)
    if job.trainer.clip_grad_norm:
        factor = (job.trainer.clip_grad_norm / (norm + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(factor)

    # Step, unless the loss or the gradient is not finite.
    if deferred:
        optimizers.step(unless=(~norm.isfinite() | (totals.count == 0)).float())
        return outcome
    outcome.grad_norm, outcome.loss_scale = number(norm), number(outcome.loss_scale)
    if outcome.finite:
        context = Context(learner.model, rates["lr"], step.number, step.epoch, outcome.logged)
        returned = learner.callbacks.before_optimize(context)
        optimizers.step()
        if None in rates.values():  # Adafactor has chosen them only now.
            rates.update(optimizers.chosen_rates())
            context = replace(context, lr=rates["lr"])
        learner.callbacks.after_optimize(context, returned)
        learner.weights.require_still_frozen()
    return outcome


def forward(learner: Learner, batch: Any, on_device: bool) -> tuple[BatchResult, Totals]:
    """What the task makes of a batch, and its totals."""
    batch = learner.placement.batch(batch)
    with learner.placement.autocast():
        result = learner.task(learner.forward, batch)
    return result, totals_of(result, on_device)


def _backward(learner: Learner, loss_sum: torch.Tensor, before: Any, count: Any) -> None:
    """Make `.grad` the gradient of the mean loss over `count` items, from that over `before`.

    A running mean. The total count is not known until the last batch,
    and a summed loss would overflow fp16.
    """
    if isinstance(count, torch.Tensor):
        count = count.where(count > 0, 1.0)
    if earlier := _gradients(learner):
        share = before / count
        for gradient in earlier:
            gradient.mul_(share)
    if learner.scaler:
        learner.scaler.scale(loss_sum / count).backward()
    elif isinstance(count, torch.Tensor):
        (loss_sum / count).backward()
    else:
        # The same gradient, without a division for autograd to go back through.
        loss_sum.backward(torch.full_like(loss_sum, 1 / count))


def _gradients(learner: Learner) -> list[torch.Tensor]:
    return [p.grad for p in learner.optimizers.parameters if p.grad is not None]


def _norm(gradients: list[torch.Tensor]) -> torch.Tensor:
    """What torch's clip_grad_norm_ computes, without its sorting by device on every update."""
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    norm: torch.Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense)))
    return norm
