"""The stacked engine: several runs of one model as one batched computation."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from runner.base.metrics import Totals
from runner.base.mutation_check import code_of
from runner.base.seeding import reseed
from runner.config.job import Job
from runner.config.run_families import stack_family
from runner.data.batch_loader import BatchLoader, MultiSeedBatchLoader
from runner.data.splits import Data
from runner.optim.optimizer_group import column, ema_share
from runner.schedules.group_schedules import Rates
from runner.stacking.evaluation import evaluate_rows, statistics_of_averages
from runner.stacking.evaluation_replay import EvaluationReplays
from runner.stacking.kept_recordings import KeptRecordings, Replays
from runner.stacking.model import StackedModel, row_totals
from runner.stacking.optimizer import StackedOptimizer
from runner.stacking.recording import KernelRecorder, RandomDraw, Unstackable
from runner.stacking.replay import Replay
from runner.stacking.update_rules import columns
from runner.store.history import Row
from runner.store.sweep_manifest import Unit
from runner.training.batch_results import one_if_zero
from runner.training.captured_values import PythonState
from runner.training.checkpoint.model_state import ModelState
from runner.training.devices import Placement
from runner.training.distributed.process_group import Processes
from runner.training.distributed.strategy import Strategy
from runner.training.engine import Outcome, Step

# A GPU may be a whole block behind the host when a signal comes.
_SECONDS_PER_BLOCK, _MAX_BLOCK_SIZE = 0.25, 100
# An epoch's last update has a shape of its own. Many more would not repay their recordings.
_MAX_RECORDINGS = 4
# Recording an evaluation takes about as long as it saves in so many.
_EVALUATIONS_TO_REPAY = 8
# A momentum of 0.8 or more takes longer than this to decay from vanishing to denormal.
_STEPS_BETWEEN_DROPS = 64
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}

Tables = Sequence[Tensor]
Numbers = tuple[list[str], Tensor]


def build_stack(
    unit: Unit,
    members: Sequence[Job],
    data: Data,
    placement: Placement,
    kept: KeptRecordings | None = None,
) -> tuple["StackedEngine", BatchLoader]:
    """Build an engine with a slot for each job, and its batch loader."""
    engine = StackedEngine(members, data, placement, unit, kept or KeptRecordings())
    loader = engine.loader
    if unit.form == "compiled":
        # Compile for an epoch's full and last batch now, while a signal can still interrupt it.
        longest = max(job.updates for job in members)
        for step in (1, min(loader.timeline.steps_per_epoch, longest)):
            (batches,) = loader.updates(range(step, step + 1))
            engine.prepare(placement.batch(batches))
    return engine, loader


def _validates_often(job: Job) -> bool:
    between = job.timeline.between_evaluations(job.trainer.eval_every)
    return not job.short and job.updates >= _EVALUATIONS_TO_REPAY * between


class StackedEngine:
    """Each slot has a row of one matrix of weights. Rows never mix, so one may diverge alone.

    In the form `called`, the model is called for each batch, and the runs share a seed. Otherwise
    an update is recorded once and then replayed, and each row has its own seed.
    """

    def __init__(
        self,
        members: Sequence[Job],
        data: Data,
        placement: Placement,
        unit: Unit,
        kept: KeptRecordings,
    ) -> None:
        self._job, self._data, self._placement, self._form = members[0], data, placement, unit.form
        self.max_block_size, self.strategy = 1, Strategy(Processes())
        self.stack = stack = StackedModel(members, data, placement, unit.fast_layers)
        self.model, self.task = stack.model, stack.task
        self._weights = ModelState(stack.model, self._job.trainer.save == "trainable")
        self._optimizer = StackedOptimizer(stack.rows, stack.model, members)
        self._members, self._selected, self._kept = members, set[int](), kept
        called = unit.form == "called"
        self._python = PythonState([] if called else code_of(self.model, self.task))
        if self._python.unverifiable:
            raise Unstackable(
                f"it uses {self._python.unverifiable}, which a recording would freeze"
            )
        self._seat(range(len(members)))
        repays = not called and any(map(_validates_often, members))
        self._evaluations = EvaluationReplays(stack, bool(self._job.metrics)) if repays else None
        given = self._job, placement.data(data), 0, placement.device
        self.loader = BatchLoader(*given) if called else MultiSeedBatchLoader(*given, self._seeds)

    def _seat(self, slots: Sequence[int]) -> None:
        """Set all that depends on which slots have the rows."""
        self._row = {slot: row for row, slot in enumerate(slots)}
        self._jobs = jobs = [self._members[slot] for slot in slots]
        stack, device = self.stack, self._placement.device
        average = [stack.evaluated] if stack.averages else []
        self._state = stack.rows, stack.others, self._optimizer.state, average
        self._seeds = list(dict.fromkeys(job.seed for job in jobs))
        self._seed_of_row = [self._seeds.index(job.seed) for job in jobs]
        self._seed_index = torch.tensor(self._seed_of_row, device=device)
        clips = [job.trainer.clip_grad_norm for job in jobs]
        limits = stack.rows.new_tensor([clip or torch.inf for clip in clips])
        self._clip = limits if any(clips) else None
        self._counts_zeros = any(job.trainer.stop_if_dead for job in jobs)
        self._replays = self._earlier_replays()

    def _earlier_replays(self) -> Replays:
        # Frozen weights are constants of a recording, and another seed may have other ones.
        if self._form != "recorded" or not all(p.requires_grad for p in self.model.parameters()):
            return {}
        stack, clip = self.stack, [] if self._clip is None else [self._clip]
        kind = stack_family(self._job), stack.shared_state, stack.fast_layers
        sizes = len(self._jobs), len(self._seeds), len(clip), self._counts_zeros
        tensors = [*tree_leaves(self._state), self._seed_index, *clip]
        return self._kept.replays_for((kind, sizes), tensors, self._python.changed)

    def keep(self, slots: Sequence[int]) -> None:
        # Compiling again would take longer than it saves, and compiled rows are not twice as fast.
        if len(slots) > (len(self._row) // 2 if self._form == "compiled" else len(self._row) - 1):
            return
        self._form = "recorded" if self._form == "compiled" else self._form
        rows = [self._row[slot] for slot in slots]
        self.stack.keep(rows)
        self._optimizer.keep(rows)
        self._seat(slots)
        if isinstance(self.loader, MultiSeedBatchLoader):
            self.loader.keep(self._seeds)

    def _tables(self, step: int, rates: Mapping[int, Rates]) -> Tables:
        """The optimizer's settings for an update and, under `trainer.ema`, the average's."""
        tables = [self._optimizer.table([rates.get(slot) for slot in self._row])]
        if self.stack.averages:
            keys = [job.trainer for job in self._jobs]
            shares = [[ema_share(own.ema or 0, step, own.ema_bias_correction)] for own in keys]
            tables.append(torch.tensor(shares, dtype=self.stack.rows.dtype))
        return list(map(self._placement.send, tables))

    def advance(self, block: Iterable[Step]) -> dict[int, list[Outcome]]:
        clock, made = time.monotonic(), []
        update = self._call if self._form == "called" else self._replay
        for number, _, batches, rates in block:
            given = self._placement.batch(batches), self._tables(number, rates)
            made.append((rates, *update(number, *given)))
            if number % _STEPS_BETWEEN_DROPS == 0:
                self._optimizer.drop_vanishing_momentum()

        # One transfer for the whole block. A row has its numbers for one update after another.
        on_host = list(map(iter, torch.cat([numbers for *_, numbers in made], dim=1).tolist()))
        outcomes: dict[int, list[Outcome]] = defaultdict(list)
        for rates, names, _ in made:
            for slot, own in rates.items():
                norm, nonzero, count, *sums = islice(on_host[self._row[slot]], 3 + len(names))
                logged = {column(name): rate.lr for name, rate in own.items()}
                totals = Totals(count, dict(zip(names, sums, strict=True)))
                outcomes[slot].append(Outcome(logged, totals, norm, nonzero_share=nonzero))
        # Where a block ends changes no result, so this may look at a clock.
        fitting = len(made) * _SECONDS_PER_BLOCK / (time.monotonic() - clock + 1e-9)
        self.max_block_size = max(1, min(int(fitting), _MAX_BLOCK_SIZE))
        return outcomes

    def _update(
        self, state: Any, batches: Sequence[Any], tables: Tables, begin: Callable[[int], None]
    ) -> Numbers:
        """The update of training/update.py, for all rows at once.

        `begin` is called with each batch's index. Returns the sums' names, and for each run a row
        of numbers: the gradient's norm, its share of non-zero entries, the count and the sums.
        """
        (rows, others, moments, average), batch_per_row = state, self._form != "called"
        leaves = [part.requires_grad_() for part in columns(rows, self.stack.shapes)]
        totals, gradient = Totals(), None
        for index, batch in enumerate(batches):
            begin(index)
            if batch_per_row:
                batch = tree_map(lambda tensor: tensor.index_select(0, self._seed_index), batch)
            count, sums, _ = self.stack.score([*leaves, *others], batch, batch_per_row)
            before, loss = totals.count, sums["loss"]
            if index:
                totals.add(row_totals(count, sums))
            else:
                totals = row_totals(count, sums)
            if not loss.requires_grad:
                continue
            share = one_if_zero(totals.count).reciprocal()
            parts = torch.autograd.grad(loss.dot(share.to(loss.dtype)), leaves, allow_unused=True)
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
        if self._counts_zeros:
            # Three times as fast as count_nonzero.
            nonzero = gradient.bool().sum(1, dtype=torch.int32).double() / gradient.shape[1]
        else:
            nonzero = torch.ones_like(totals.count)
        if self._clip is not None:
            gradient.mul_((self._clip / (norm + 1e-6)).clamp_(max=1)[:, None])
        self._optimizer.step(rows, moments, gradient, tables[0], totals.count > 0)
        if average:
            average[0].lerp_(rows, tables[1])
        numbers = [norm.double(), nonzero, totals.count, *totals.sums.values()]
        return list(totals.sums), torch.stack(numbers, 1)

    def _call(self, step: int, batches: Sequence[Any], tables: Tables) -> Numbers:
        def begin(index: int) -> None:
            reseed("dropout", self._job.seed, step, index, 0, device=self._placement.device)

        return self._update(self._state, batches, tables, begin)

    def _replay(self, step: int, batches: Sequence[Any], tables: Tables) -> Numbers:
        replay, names = self.prepare(batches)
        if self._python.changed():
            self._replays.clear()
            raise Unstackable("a Python value that it reads has changed")
        drawn = self._random_inputs(replay.draws, step)
        return names, replay([*tree_leaves(batches), *tables, *drawn])[0]

    def prepare(self, batches: Sequence[Any]) -> tuple[Replay, list[str]]:
        """The replay for batches of these shapes, and the names of its sums."""
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in tree_leaves(batches))
        if shapes not in self._replays:
            self._replays[shapes] = self._record(batches)
        return self._replays[shapes]

    def _record(self, batches: Sequence[Any]) -> tuple[Replay, list[str]]:
        if len(self._replays) == _MAX_RECORDINGS:
            raise Unstackable("its batches have many shapes")
        tables = self._tables(1, {})
        # Record on copies of the state. Then every real update is a replay, also after a resume.
        tensors, structure = tree_flatten((self._state, batches, tables))
        copies = [tensor.clone() for tensor in tensors]
        state, batches, tables = tree_unflatten(copies, structure)
        with KernelRecorder(copies) as recorder:
            names, numbers = self._update(state, batches, tables, recorder.begin)
        state, compiled = tree_leaves(self._state), self._form == "compiled"
        return Replay(recorder.finish([numbers]), state, compiled), names

    def _random_inputs(self, draws: Sequence[RandomDraw], step: int) -> list[Tensor]:
        """The random values, such as dropout masks, that each row would draw in a lone run."""
        inputs: list[Tensor] = []
        for batch, group in groupby(draws, lambda draw: draw.batch):
            own, by_seed = list(group), []
            for seed in self._seeds:
                reseed("dropout", seed, step, batch, 0, device=self._placement.device)
                by_seed.append([draw.make() for draw in own])
            by_row = [by_seed[seed] for seed in self._seed_of_row]
            inputs += map(torch.stack, zip(*by_row, strict=True))
        return inputs

    def end_epoch(self, row: Row) -> Mapping[str, float]:
        return {}

    def evaluate(self, batches: Iterable[Any], slots: Sequence[int]) -> dict[int, Totals]:
        # Rows that are always due together are scored together, finished ones too. Then their
        # rounding does not depend on which runs had finished before a resume.
        cadences = [(job.updates, job.trainer.eval_every) for job in self._jobs]
        peers: dict[Any, list[int]] = {cadences[self._row[slot]]: [] for slot in slots}
        for row, cadence in enumerate(cadences):
            peers.get(cadence, []).append(row)
        wanted = {self._row[slot] for slot in slots}
        groups, replays = list(peers.values()), self._evaluations
        with self._statistics(slots):
            totals = evaluate_rows(self.stack, groups, wanted, batches, self._job, replays)
        return {slot: totals[self._row[slot]] for slot in slots}

    def _statistics(self, slots: Sequence[int]) -> AbstractContextManager[None]:
        rows = [self._row[slot] for slot in slots if slot not in self._selected]
        return statistics_of_averages(self.stack, rows, self._job, self._data)

    def weights(self, slot: int) -> dict[str, Any]:
        with self._statistics([slot]):
            self.stack.row_to_model(self._row[slot])
        return self._weights.export()

    def export(self, slot: int) -> dict[str, Any]:
        self.stack.row_to_model(row := self._row[slot])
        trained = self.stack.trained(row) if self.stack.averages else []
        return {
            "model": self._weights.export(),
            "training_weights": [view.clone() for view in trained],
            "optimizers": self._optimizer.export(row),
            "scaler": {},
            "callbacks": {},
        }

    def load_weights(self, slot: int, weights: dict[str, Any]) -> None:
        self._load_model(self._row[slot], weights)
        # They come with their own batch-norm statistics.
        self._selected.add(slot)

    def load(self, slot: int, state: Mapping[str, Any]) -> None:
        self._load_model(row := self._row[slot], state["model"])
        for view, saved in zip(self.stack.trained(row), state["training_weights"], strict=False):
            view.copy_(saved)
        self._optimizer.load(row, state["optimizers"])

    def _load_model(self, row: int, weights: dict[str, Any]) -> None:
        # First, since trainer.save=trainable leaves some tensors out.
        self.stack.row_to_model(row)
        self._weights.load(weights)
        self.stack.model_to_row(row)
