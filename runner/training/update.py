"""One update of one run: forward, backward, clip, step."""

from dataclasses import replace
from typing import Any

import torch

from runner.base.metrics import Totals
from runner.base.seeding import reseed
from runner.training.batch_results import number, one_if_zero, totals_of
from runner.training.build_parts import Learner
from runner.training.callbacks import Context
from runner.training.distributed.strategy import Scored
from runner.training.engine import Outcome, Step


def update(learner: Learner, step: Step) -> Outcome:
    """One step of the optimizer on the mean loss of all counted items.

    If the learner is `deferred`, the numbers stay on the device, and nothing here waits for them.
    """
    job, optimizers, scaler = learner.job, learner.optimizers, learner.scaler
    device, deferred, strategy = learner.placement.device, learner.deferred, learner.strategy
    rates = optimizers.prepare(step.rates[0])

    def score(index: int, batch: Any) -> Scored:
        reseed("dropout", job.seed, step.number, index, learner.processes.rank, device=device)
        result, scores = forward(learner, batch, on_device=deferred)
        learner.empty_batch_mask.count = scores.count
        return result, scores

    # Forward and backward, a batch at a time. Several processes end with the mean over all.
    totals, before = Totals(), 0.0
    for done in strategy.passes(step.batches, score):
        if done.loss_sum is not None:
            _backward(learner, done.loss_sum, before, done.divisor)
        totals, before = done.totals, done.divisor
    outcome = Outcome(rates, totals)
    gradients = strategy.gradients(optimizers.parameters)
    if not gradients or not (deferred or outcome.totals.count):
        return outcome

    # Clip, after taking fp16's loss scale out again.
    if scaler:
        outcome.loss_scale = scaler.scale(torch.ones((), device=device))
        scaler.unscale_(optimizers)  # type: ignore[arg-type]
        scaler.update()
    outcome.grad_norm = norm = strategy.norm(gradients)
    if job.trainer.stop_if_dead:
        outcome.nonzero_share = strategy.nonzero_share(gradients)
    if job.trainer.clip_grad_norm:
        factor = (job.trainer.clip_grad_norm / (norm + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(factor)

    # Step, unless the loss or the gradient is not finite.
    if deferred:
        optimizers.step(skip=(~norm.isfinite() | (totals.count == 0)).float())
        return outcome
    outcome.grad_norm, outcome.loss_scale = number(norm), number(outcome.loss_scale)
    outcome.nonzero_share = number(outcome.nonzero_share)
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


def forward(learner: Learner, batch: Any, on_device: bool) -> Scored:
    """Call the task on a batch. Returns its result, and the same as totals."""
    batch = learner.placement.batch(batch)
    with learner.placement.autocast():
        result = learner.task(learner.forward, batch)
    return result, totals_of(result, on_device)


def _backward(learner: Learner, loss_sum: torch.Tensor, before: Any, count: Any) -> None:
    """Add a batch to `.grad`, which is the gradient of a running mean of the loss.

    That mean was over `before` items, and is now over `count`. The final count is not known until
    the last batch, and a summed loss would overflow fp16.
    """
    count = one_if_zero(count)
    if earlier := learner.strategy.gradients(learner.optimizers.parameters):
        share = before / count
        for gradient in earlier:
            gradient.mul_(share)
    if learner.scaler:
        learner.scaler.scale(loss_sum / count).backward()
    elif isinstance(count, torch.Tensor):
        (loss_sum / count).backward()
    else:
        # Not as the gradient to start from: to check its shape, torch would import sympy.
        (loss_sum * (1 / count)).backward()
