"""The verdict on a grid of runs: tune each entry on one split, score it on another, and test it
against the best."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from runner.analysis import grouping, statistics
from runner.analysis.observations import Observation, Status, Trial
from runner.analysis.suggested_study import study_command
from runner.analysis.verdict import Candidate, Entry, Ranking, Verdict
from runner.config.compare_checks import require_known_keys, require_metric_among, sign_of
from runner.config.same_experiment import flatten, within
from runner.config.sections import CompareKeys
from runner.store.code_changes import mixed_code_warning
from runner.store.results import Excluded, FinishedRun, Found, Result, ours
from runner.store.summary import Summary

OTHER_METRIC = {"loss": "acc", "acc": "loss"}

# For each entry's label: the name of its schedule, and its candidates.
Grids = dict[str, tuple[str, list[Candidate]]]


def compare(found: Found, keys: CompareKeys) -> Verdict:
    sign, unscored = sign_of(keys), []
    runs = [grouping.with_formulas(run, keys) for run in found.runs]
    # Others' runs have only the keys that they are ranked by, as they spell them.
    if runs and len(ours(runs)) == len(runs):
        require_known_keys(keys, {key for run in runs for key in run.experiment.resolved})
    if names := {n for run in runs if run.status == "completed" for n in run.metrics}:
        require_metric_among(keys, names)

    groups, excluded = [], list(found.excluded)
    for group in grouping.into_rankings(runs, keys):
        tuned_on, metric = _metrics(group, keys.metric)
        usable = []
        for run in group:
            lacking = [name for name in (tuned_on, metric) if run.value(name) is None]
            if lacking and run.status == "completed":
                unscored.append(run)
                excluded.append(Excluded(run.folder, "skipped", run.lacks(lacking[0])))
            else:
                usable.append(run)
        if usable:
            groups.append((tuned_on, metric, grouping.into_entries(usable, keys)))

    failed = grouping.FailedRuns([*found.failed, *unscored], keys)
    firsts = [[entry[0] for entry in entries] for *_, entries in groups]
    labels = grouping.label_entries(firsts, keys)
    settings = grouping.describe_settings([first[0] for first in firsts], keys)
    rankings: list[Ranking] = []
    for (tuned_on, metric, members), row, setting in zip(groups, labels, settings, strict=True):
        every = [run for own in members for run in own]
        # A seed that failed for every entry says nothing against any.
        seeds = {run.seed for run in every}
        grids = {
            label: (own[0].option("scheduler"), _grid(number, own, keys, tuned_on, failed, seeds))
            for number, (label, own) in enumerate(zip(row, members, strict=True))
        }
        entries = _rank(grids, tuned_on, metric, sign)
        ranking = Ranking(
            setting=setting,
            subject=grouping.subject(every),
            tuned_on=tuned_on,
            metric=metric,
            second_metric=_second_metric(metric),
            sign=sign,
            entries=entries,
            built_in=bool(ours(every)),
            problem=grouping.problem(every[0], keys),
            rival=_rival(grids, entries[0], tuned_on, metric),
            warnings=_warnings([run.summary for run in ours(every)]),
            scored_at=min((run.scored_at for run in every if run.scored_at), default=None),
            follow_up=None if rankings else study_command(_examples(entries, every), found, keys),
        )
        rankings.append(ranking)
    every_label = list(dict.fromkeys(label for row in labels for label in row))
    return Verdict(keys, rankings, excluded, every_label, found.commands)


def _metrics(runs: Sequence[FinishedRun], asked: str) -> tuple[str, str]:
    """The metric that chooses the tuned values, and the one that scores them."""
    split, _, name = asked.partition("/")
    completed = [run.metrics for run in runs if run.status == "completed"]
    if split != "val" or not completed:
        return asked, asked
    has_val = any(asked in metrics or "val/loss" in metrics for metrics in completed)
    tuned_on = asked if has_val else f"train/{name}"
    return tuned_on, f"test/{name}" if all(f"test/{name}" in m for m in completed) else tuned_on


def _second_metric(metric: str) -> str:
    split, _, name = metric.partition("/")
    return f"{split}/{OTHER_METRIC.get(name, 'loss')}"


def _grid(
    entry: int,
    runs: Sequence[FinishedRun],
    keys: CompareKeys,
    tuned_on: str,
    failed: grouping.FailedRuns,
    seeds: set[int],
) -> list[Candidate]:
    candidates = []
    for group in grouping.into_candidates(runs, keys):
        first, spelled = group[0], group[0].experiment.spelled
        given, scale, highest = {"optimizer.lr": first.peak}, None, 1.0
        if isinstance(first, Result):
            given, scheduler = dict(flatten(first.job.config)), first.job.scheduler
            scale = None if scheduler.kind == "adafactor" else first.job.lr_scale
            if scheduler.kind == "piecewise":
                highest = max(piece.rate for piece in scheduler.keys["spec"])
        own_rates = highest * (1.0 if scale is None else scale)
        candidate = Candidate(
            runs=[_observe(entry, run, tuned_on) for run in sorted(group, key=lambda r: r.seed)],
            lr=first.peak,
            position=own_rates if first.peak is None else first.peak,
            lr_scale=scale,
            tuned={key: given.get(key, spelled[key]) for key in spelled if within(key, keys.tune)},
            failed=sum(seed in seeds or seed < 0 for seed in failed.seeds_of(group)),
        )
        candidates.append(candidate)
    return sorted(candidates, key=lambda candidate: candidate.position)


def _observe(entry: int, run: FinishedRun, tuned_on: str) -> Observation:
    trial, metrics = Trial(entry, run.peak, run.seed), {n: run.value(n) for n in run.metrics}
    score = None if run.status == "diverged" else metrics[tuned_on]
    status: Status = "diverged" if score is None else "completed"
    return Observation(trial, status, score, metrics=metrics, folder=str(run.folder))


def _rank(grids: Grids, tuned_on: str, metric: str, sign: int) -> list[Entry]:
    entries = [_tune(label, *grid, tuned_on, metric, sign) for label, grid in grids.items()]
    gaps = statistics.compare_with_best([entry.scores for entry in entries], sign)
    return [replace(entries[index], gap=gap) for index, gap in gaps]


def _tune(
    label: str, scheduler: str, grid: list[Candidate], tuned_on: str, metric: str, sign: int
) -> Entry:
    """Choose the candidate with the best mean over the seeds that all of them have."""
    values = [{} if each.diverged or each.failed else each.values(tuned_on) for each in grid]
    seeds = [set(by_seed) for by_seed in values if by_seed]
    shared = sorted(set.intersection(*seeds)) if seeds else []
    candidates = [
        replace(candidate, mean=fmean(by_seed[s] for s in shared or by_seed) if by_seed else None)
        for candidate, by_seed in zip(grid, values, strict=True)
    ]
    eligible = [candidate for candidate in candidates if candidate.mean is not None]
    if not eligible:
        return Entry(label, scheduler, candidates, None, False, {}, None, None)
    chosen = min(eligible, key=lambda candidate: sign * (candidate.mean or 0.0))
    scores, second = chosen.values(metric), chosen.values(_second_metric(metric))
    ends = {candidates[0].position, candidates[-1].position}
    return Entry(
        label,
        scheduler,
        candidates,
        chosen,
        at_edge=len(ends) == 2 and chosen.position in ends,
        scores=scores,
        mean=fmean(scores.values()) if scores else None,
        interval=statistics.score_interval(metric, list(scores.values())),
        second_mean=fmean(second.values()) if second else None,
        tuned_unpaired=not shared and min(scores, default=0) >= 0,
    )


def _examples(entries: Sequence[Entry], runs: Sequence[FinishedRun]) -> list[FinishedRun]:
    """A run of each entry at its chosen values, in the order of their labels."""
    by_folder = {str(run.folder): run for run in runs}
    chosen = [e.chosen or e.candidates[0] for e in sorted(entries, key=lambda e: e.label)]
    return [by_folder[str(candidate.runs[0].folder)] for candidate in chosen]


def _warnings(runs: Sequence[Summary]) -> list[str]:
    found = [*(warning for run in runs for warning in run.warnings), mixed_code_warning(runs)]
    return list(dict.fromkeys(filter(None, found)))


def _rival(grids: Grids, best: Entry, tuned_on: str, metric: str) -> str | None:
    name = metric.partition("/")[2]
    if not (other := OTHER_METRIC.get(name)) or not best.scores:
        return None
    other_tuned_on, other_metric = (m.removesuffix(name) + other for m in (tuned_on, metric))
    entries = _rank(grids, other_tuned_on, other_metric, 1 if other == "loss" else -1)
    same = next(entry for entry in entries if entry.label == best.label)
    return entries[0].label if entries[0].scores and entries[0].mean != same.mean else None
