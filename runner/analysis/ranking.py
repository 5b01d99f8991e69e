"""The comparison: tune each entry on one split, score it on another, test it against the best."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from runner.analysis import grouping, statistics
from runner.analysis.statistics import Gap, Interval
from runner.base.metrics import direction
from runner.config.compare_checks import require_known_keys, require_metric_among, sign_of
from runner.config.experiment import flatten, within
from runner.config.sections import CompareKeys
from runner.store.results import FinishedRun, Found, Result, ours

OTHER_METRIC = {"loss": "acc", "acc": "loss"}


@dataclass(frozen=True)
class Candidate:
    """An entry's runs at one value of the tuned keys."""

    runs: list[FinishedRun]
    tuned: dict[str, Any]
    # Of the metric that chooses, over the seeds that the candidates share. None if not eligible.
    mean: float | None = None
    # How many more seeds raised, or gave no score. The others are then only the survivors.
    failed: int = 0

    @property
    def peak(self) -> float | None:
        return self.runs[0].peak

    @property
    def rate(self) -> float:
        """The peak or, for a schedule with its own rates, what they are multiplied by."""
        scale = next((run.job.lr_scale for run in ours(self.runs[:1])), 1.0)
        return scale if self.peak is None else self.peak

    @property
    def diverged(self) -> int:
        return sum(run.status == "diverged" for run in self.runs)

    def values(self, metric: str) -> dict[int, float]:
        return {run.seed: v for run in self.runs if (v := run.value(metric)) is not None}


@dataclass(frozen=True)
class Entry:
    label: str
    candidates: list[Candidate]
    chosen: Candidate | None
    # The seeds that the choice rests on. Empty if the candidates share none.
    shared_seeds: list[int]
    scores: dict[int, float]
    interval: Interval | None
    gap: Gap = field(default=Gap("unknown"))

    @property
    def mean(self) -> float | None:
        return self.average(self.scores)

    @property
    def edge(self) -> str | None:
        """`lowest` or `highest`, if the chosen rate is at that end of two or more."""
        rates = {candidate.rate for candidate in self.candidates}
        if not self.chosen or len(rates) < 2:
            return None
        return {min(rates): "lowest", max(rates): "highest"}.get(self.chosen.rate)

    @staticmethod
    def average(values: dict[int, float]) -> float | None:
        return fmean(values.values()) if values else None


@dataclass(frozen=True)
class Ranking:
    setting: dict[str, Any]
    # Equal for rankings that differ only in their budget.
    problem: str
    tuned_on: str
    metric: str
    # 1 if a lower score is better, else -1.
    sign: int
    # Best first.
    entries: list[Entry]
    # The entry that would come first on accuracy rather than loss, or the other way round.
    rival: str | None = None

    @property
    def runs(self) -> list[FinishedRun]:
        return [run for entry in self.entries for each in entry.candidates for run in each.runs]

    @property
    def tests(self) -> int:
        return statistics.pairs([entry.scores for entry in self.entries])


@dataclass(frozen=True)
class Comparison:
    keys: CompareKeys
    found: Found
    rankings: list[Ranking]
    # Runs that completed without a metric that the ranking needs, and its name.
    unscored: list[tuple[FinishedRun, str]]
    # Every entry's label, in an order that does not depend on the results.
    labels: list[str]


def compare(found: Found, keys: CompareKeys) -> Comparison:
    sign, unscored = sign_of(keys), []
    runs = [grouping.with_formulas(run, keys) for run in found.runs]
    if runs:
        known = {key for run in runs for key in run.experiment.resolved}
        # Others' runs have only the keys that they are ranked by, as they spell them.
        if len(ours(runs)) == len(runs):
            require_known_keys(keys, known)
    if names := {n for run in runs if run.status == "completed" for n in run.metrics}:
        require_metric_among(keys, names)

    groups = []
    for group in grouping.into_rankings(runs, keys):
        tuned_on, metric = _metrics(group, keys.metric)
        usable = []
        for run in group:
            lacks = [name for name in (tuned_on, metric) if run.value(name) is None]
            if lacks and run.status == "completed":
                unscored.append((run, lacks[0]))
            else:
                usable.append(run)
        if usable:
            groups.append((tuned_on, metric, grouping.into_entries(usable, keys)))

    lost = grouping.Losses([*found.failed, *(run for run, _ in unscored)], keys)
    firsts = [[entry[0] for entry in entries] for *_, entries in groups]
    labels = grouping.label_entries(firsts, keys)
    settings = grouping.describe_settings([first[0] for first in firsts], keys)
    rankings = []
    for (tuned_on, metric, members), names_, setting in zip(groups, labels, settings, strict=True):
        # A seed that failed for everyone says nothing against anyone.
        seeds = {run.seed for runs in members for run in runs}
        grids = {n: _grid(runs, keys, lost, seeds) for n, runs in zip(names_, members, strict=True)}
        entries = _rank(grids, tuned_on, metric, sign)
        rival = _rival(grids, entries[0], tuned_on, metric)
        problem = grouping.problem(members[0][0], keys)
        rankings.append(Ranking(setting, problem, tuned_on, metric, sign, entries, rival))
    every_label = list(dict.fromkeys(label for row in labels for label in row))
    return Comparison(keys, found, rankings, unscored, every_label)


def _metrics(runs: Sequence[FinishedRun], asked: str) -> tuple[str, str]:
    """The metric that chooses the tuned values, and the one that scores them."""
    split, _, name = asked.partition("/")
    completed = [run.metrics for run in runs if run.status == "completed"]
    if split != "val" or not completed:
        return asked, asked
    has_val = any(asked in metrics or "val/loss" in metrics for metrics in completed)
    tuned_on = asked if has_val else f"train/{name}"
    return tuned_on, f"test/{name}" if all(f"test/{name}" in m for m in completed) else tuned_on


def _grid(
    runs: Sequence[FinishedRun], keys: CompareKeys, lost: grouping.Losses, seeds: set[int]
) -> list[Candidate]:
    candidates = []
    for group in grouping.into_candidates(runs, keys):
        first, spelled = group[0], group[0].experiment.spelled
        given = (
            dict(flatten(first.job.config))
            if isinstance(first, Result)
            else {"optimizer.lr": first.peak}
        )
        tuned = {key: given.get(key, spelled[key]) for key in spelled if within(key, keys.tune)}
        group.sort(key=lambda run: run.seed)
        candidates.append(
            Candidate(group, tuned, failed=sum(s in seeds or s < 0 for s in lost.seeds_of(group)))
        )
    return sorted(candidates, key=lambda candidate: candidate.rate)


def _rank(grids: dict[str, list[Candidate]], tuned_on: str, metric: str, sign: int) -> list[Entry]:
    entries = [_tune(label, grid, tuned_on, metric, sign) for label, grid in grids.items()]
    gaps = statistics.judge([entry.scores for entry in entries], sign)
    return [replace(entries[index], gap=gap) for index, gap in gaps]


def _tune(label: str, grid: list[Candidate], tuned_on: str, metric: str, sign: int) -> Entry:
    values = [{} if each.diverged or each.failed else each.values(tuned_on) for each in grid]
    seeds = [set(by_seed) for by_seed in values if by_seed]
    shared = sorted(set.intersection(*seeds)) if seeds else []
    candidates = [
        replace(candidate, mean=fmean(by_seed[s] for s in shared or by_seed) if by_seed else None)
        for candidate, by_seed in zip(grid, values, strict=True)
    ]
    eligible = [candidate for candidate in candidates if candidate.mean is not None]
    chosen = min(eligible, key=lambda candidate: sign * (candidate.mean or 0.0), default=None)
    scores = chosen.values(metric) if chosen else {}
    interval = statistics.score_interval(metric, list(scores.values()))
    return Entry(label, candidates, chosen, shared, scores, interval)


def _rival(
    grids: dict[str, list[Candidate]], best: Entry, tuned_on: str, metric: str
) -> str | None:
    name = metric.partition("/")[2]
    if not (other := OTHER_METRIC.get(name)) or not best.scores:
        return None
    other_tuned_on, other_metric = (m.removesuffix(name) + other for m in (tuned_on, metric))
    entries = _rank(grids, other_tuned_on, other_metric, 1 if direction(other) == "min" else -1)
    ours = next(entry for entry in entries if entry.label == best.label)
    return entries[0].label if entries[0].scores and entries[0].mean != ours.mean else None
