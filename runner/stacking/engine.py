"""The stacked engine: several runs of one model as one batched computation."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from runner.base.metrics import Totals
from runner.base.mutation_check import code_of
from runner.base.seeding import reseed
from runner.config.job import Job
from runner.data.batch_loader import BatchLoader, MultiSeedBatchLoader
from runner.data.splits import Data
from runner.schedules.group_schedules import MAIN
from runner.stacking.model import StackedModel
from runner.stacking.optimizer import StackedOptimizer, columns
from runner.stacking.recording import KernelRecorder, RandomDraw, Unstackable
from runner.stacking.replay import Replay
from runner.store.history import Row
from runner.store.sweep_manifest import Unit
from runner.training.batch_results import evaluating, one_if_zero
from runner.training.captured_values import PythonState
from runner.training.checkpoint.model_state import ModelState
from runner.training.devices import Placement
from runner.training.distributed.process_group import Processes
from runner.training.distributed.strategy import Strategy
from runner.training.engine import Outcome, Step
from runner.training.eval_metrics import EvalMetrics

# A GPU may be a whole block behind the host when a signal comes.
_SECONDS_PER_BLOCK, _MAX_BLOCK_SIZE = 0.25, 100
# An epoch's last update has a shape of its own. Many more would not repay their recordings.
_MAX_RECORDINGS = 4
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def build_stack(
    unit: Unit, members: Sequence[Job], data: Data, placement: Placement
) -> tuple["StackedEngine", BatchLoader]:
    """Build an engine with a slot for each job, and its batch loader."""
    engine = StackedEngine(members, data, placement, unit)
    given = members[0], placement.data(data), 0, placement.device
    if unit.form == "called":
        return engine, BatchLoader(*given)
    loader = MultiSeedBatchLoader(*given, engine.seeds)
    if unit.form == "compiled":
        # Compile for an epoch's full and last batch now, while a signal can still interrupt it.
        for step in (1, min(loader.timeline.steps_per_epoch, members[0].updates)):
            (batches,) = loader.updates(range(step, step + 1))
            engine.prepare(placement.batch(batches))
    return engine, loader


class StackedEngine:
    """A slot is a row of one matrix of weights. Rows never mix, so one may diverge alone.

    In the form `called`, the model is called for each batch, and the runs share a seed. Otherwise
    an update is recorded once and then replayed, and each row has its own seed.
    """

    def __init__(
        self, members: Sequence[Job], data: Data, placement: Placement, unit: Unit
    ) -> None:
        self._job, self._placement, self._form = members[0], placement, unit.form
        self.max_block_size, self.strategy = 1, Strategy(Processes())
        self.stack = stack = StackedModel(members, data, placement, unit.fast_layers)
        self.model, self.task = stack.model, stack.task
        self._weights = ModelState(stack.model, self._job.trainer.save == "trainable")
        self._optimizer = StackedOptimizer(stack.rows, stack.shapes, members)
        self._state = stack.rows, stack.others, self._optimizer.state

        self.seeds = list(dict.fromkeys(job.seed for job in members))
        self._seed_of_row = [self.seeds.index(job.seed) for job in members]
        self._seed_index = torch.tensor(self._seed_of_row, device=placement.device)
        clips = [member.trainer.clip_grad_norm for member in members]
        limits = stack.rows.new_tensor([clip or torch.inf for clip in clips])
        self._clip = limits if any(clips) else None
        self._counts_nonzero = any(member.trainer.stop_if_dead for member in members)
        self._replays: dict[Any, tuple[Replay, list[str]]] = {}
        self._python = PythonState(code_of(self.model, self.task) if unit.form != "called" else [])
        if self._python.unverifiable:
            raise Unstackable(
                f"it uses {self._python.unverifiable}, which a recording would freeze"
            )

    def advance(self, block: Iterable[Step]) -> dict[int, list[Outcome]]:
        clock, made, placement = time.monotonic(), [], self._placement
        for step in block:
            rates = {slot: own[MAIN] for slot, own in step.rates.items()}
            table = placement.send(self._optimizer.table(rates))
            update = self._call if self._form == "called" else self._replay
            made.append((rates, *update(step.number, placement.batch(step.batches), table)))

        # One transfer for the whole block. A row has its numbers for one update after another.
        on_host = list(map(iter, torch.cat([numbers for *_, numbers in made], dim=1).tolist()))
        outcomes: dict[int, list[Outcome]] = defaultdict(list)
        for rates, names, _ in made:
            for slot, rate in rates.items():
                norm, nonzero, count, *sums = islice(on_host[slot], 3 + len(names))
                totals = Totals(count, dict(zip(names, sums, strict=True)))
                outcomes[slot].append(Outcome({"lr": rate.lr}, totals, norm, nonzero_share=nonzero))
        # Where a block ends changes no result, so this may look at a clock.
        fitting = len(made) * _SECONDS_PER_BLOCK / (time.monotonic() - clock + 1e-9)
        self.max_block_size = max(1, min(int(fitting), _MAX_BLOCK_SIZE))
        return outcomes

    def _update(
        self, state: Any, batches: Sequence[Any], table: Tensor, begin: Callable[[int], None]
    ) -> tuple[list[str], Tensor]:
        """The update of training/update.py, for all rows at once.

        `table` has each row's rate and momentum, and `begin` is called with each batch's index.
        Returns the sums' names, and for each run a row of numbers: the gradient's norm, its share
        of non-zero entries, the count and the sums.
        """
        (rows, others, moments), batch_per_row = state, self._form != "called"
        leaves = [part.requires_grad_() for part in columns(rows, self.stack.shapes)]
        totals, gradient = Totals(), None
        for index, batch in enumerate(batches):
            begin(index)
            if batch_per_row:
                batch = tree_map(lambda tensor: tensor.index_select(0, self._seed_index), batch)
            count, sums, _ = self.stack.score([*leaves, *others], batch, batch_per_row)
            before, loss = totals.count, sums["loss"]
            totals.add(_totals(count, sums))
            if not loss.requires_grad:
                continue
            share = 1 / one_if_zero(totals.count)
            parts = torch.autograd.grad((loss * share).sum(), leaves, allow_unused=True)
            if any(part is None for part in parts):
                raise Unstackable("some of its parameters get no gradient")
            new = torch.cat([part.reshape(len(rows), -1) for part in parts], dim=1)
            # Zero the rows with an empty batch, whose gradient may be NaN. NaN times 0 is NaN, so
            # multiply the bits as integers.
            new.view(_INTEGERS[new.element_size()]).mul_((count != 0)[:, None])
            # A running mean, as in the eager engine.
            if gradient is not None:
                new.addcmul_(gradient, (before * share).to(new.dtype)[:, None])
            gradient = new

        gradient = torch.zeros_like(rows) if gradient is None else gradient
        norm = torch.linalg.vector_norm(gradient, dim=1)
        if self._counts_nonzero:
            nonzero = gradient.count_nonzero(dim=1).double() / gradient.shape[1]
        else:
            nonzero = torch.ones_like(totals.count)
        if self._clip is not None:
            gradient.mul_((self._clip / (norm + 1e-6)).clamp_(max=1)[:, None])
        self._optimizer.step(rows, moments, gradient, table, totals.count > 0)
        numbers = [norm.double(), nonzero, totals.count, *totals.sums.values()]
        return list(totals.sums), torch.stack(numbers, 1)

    def _call(self, step: int, batches: Sequence[Any], table: Tensor) -> tuple[list[str], Tensor]:
        def begin(index: int) -> None:
            reseed("dropout", self._job.seed, step, index, 0, device=self._placement.device)

        return self._update(self._state, batches, table, begin)

    def _replay(self, step: int, batches: Sequence[Any], table: Tensor) -> tuple[list[str], Tensor]:
        replay, names = self.prepare(batches)
        if self._python.changed():
            raise Unstackable("a Python value that it reads has changed")
        drawn = self._random_inputs(replay.draws, step)
        return names, replay([*tree_leaves(batches), table, *drawn])[0]

    def prepare(self, batches: Sequence[Any]) -> tuple[Replay, list[str]]:
        """The replay for batches of these shapes, and the names of its sums."""
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in tree_leaves(batches))
        if shapes not in self._replays:
            self._replays[shapes] = self._record(batches)
        return self._replays[shapes]

    def _record(self, batches: Sequence[Any]) -> tuple[Replay, list[str]]:
        if len(self._replays) == _MAX_RECORDINGS:
            raise Unstackable("its batches have many shapes")
        table = self._placement.send(self._optimizer.table({}))
        # Record on copies of the state. Then every real update is a replay, also after a resume.
        tensors, structure = tree_flatten((self._state, batches, table))
        copies = [tensor.clone() for tensor in tensors]
        state, batches, table = tree_unflatten(copies, structure)
        with KernelRecorder(copies) as recorder:
            names, numbers = self._update(state, batches, table, recorder.begin)
        state, compiled = tree_leaves(self._state), self._form == "compiled"
        return Replay(recorder.finish([numbers]), state, compiled), names

    def _random_inputs(self, draws: Sequence[RandomDraw], step: int) -> list[Tensor]:
        """The random values, such as dropout masks, that each row would draw in a lone run."""
        inputs: list[Tensor] = []
        for batch, group in groupby(draws, lambda draw: draw.batch):
            own, by_seed = list(group), []
            for seed in self.seeds:
                reseed("dropout", seed, step, batch, 0, device=self._placement.device)
                by_seed.append([draw.make() for draw in own])
            by_row = [by_seed[seed] for seed in self._seed_of_row]
            inputs += map(torch.stack, zip(*by_row, strict=True))
        return inputs

    def end_epoch(self, row: Row) -> Mapping[str, float]:
        return {}

    def evaluate(self, batches: Iterable[Any]) -> list[Totals]:
        tensors, placement, totals = self.stack.tensors, self._placement, Totals()
        metrics = [EvalMetrics(self._job) for _ in self._seed_of_row]
        predict = bool(self._job.metrics)
        with evaluating(self.model):
            for index, batch in enumerate(batches):
                reseed("evaluation", index, 0, device=placement.device)
                count, sums, outputs = self.stack.score(
                    tensors, placement.batch(batch), False, predict
                )
                totals.add(_totals(count, sums))
                for slot, own in enumerate(metrics if predict else ()):
                    own.add(*[rows[slot] for rows in outputs] or (None, None))
        table = torch.stack([totals.count, *totals.sums.values()], dim=1).tolist()
        each = [Totals(count, dict(zip(totals.sums, sums, strict=True))) for count, *sums in table]
        return [own.compute(sums, Processes()) for own, sums in zip(metrics, each, strict=True)]

    def weights(self, slot: int) -> dict[str, Any]:
        self.stack.row_to_model(slot)
        return self._weights.export()

    def export(self, slot: int) -> dict[str, Any]:
        return {
            "model": self.weights(slot),
            "training_weights": [],
            "optimizers": {MAIN: self._optimizer.export(slot)},
            "scaler": {},
            "callbacks": {},
        }

    def load_weights(self, slot: int, weights: dict[str, Any]) -> None:
        # First, since trainer.save=trainable leaves some tensors out.
        self.stack.row_to_model(slot)
        self._weights.load(weights)
        self.stack.model_to_row(slot)

    def load(self, slot: int, state: Mapping[str, Any]) -> None:
        self.load_weights(slot, state["model"])
        self._optimizer.load(slot, state["optimizers"][MAIN])


def _totals(count: Tensor, sums: Mapping[str, Tensor]) -> Totals:
    empty = count == 0
    return Totals(
        count.detach().double(),
        {k: v.detach().double().masked_fill(empty, 0) for k, v in sums.items()},
    )
