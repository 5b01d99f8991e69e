"""A ranking as a table and a sentence, the same for the terminal, the page and wandb."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.analysis.ranking import OTHER_METRIC, Comparison, Entry, Ranking
from runner.base import console
from runner.base.errors import show
from runner.base.metrics import format_value, is_accuracy
from runner.config.compare_checks import BUDGET
from runner.config.sections import CompareKeys
from runner.store.results import Excluded, ours

# In a figure: as many as there are colours.
MOST_ENTRIES = 15


def title(ranking: Ranking, with_budget: bool = True) -> str:
    setting, words = dict(ranking.setting), []
    if "model" in setting and "data" in setting:
        words.append(f"{setting.pop('model')} on {setting.pop('data')}")
    if setting.get("task") == "classification":
        del setting["task"]
    budget = setting.pop(BUDGET, None)
    words += [f"{key}={value}" for key, value in setting.items()]
    if budget and with_budget:
        words.append(f"{budget:,} examples seen")
    return ", ".join(words) or "All runs"


def about(subject: Mapping[str, Sequence[Any]]) -> str:
    """`cnn on mnist1d, trained with torch_adamw for 1,440 updates of 100 examples`."""
    said = {
        name: listing([f"{v:,}" if isinstance(v, int) else v for v in values] or ["?"], "or")
        for name, values in subject.items()
    }
    if not said:
        return "runs of another trainer"
    for kind in said.keys() & {"function", "command"}:
        return f"the {kind} {said[kind]}"
    return (
        "{model} on {data}, trained with {optimizer} for {updates} updates of "
        "{examples_per_update} examples"
    ).format(**said)


def table(ranking: Ranking) -> tuple[list[str], list[list[str]]]:
    """The headings, and a row for each entry."""
    metric = ranking.metric
    split, _, name = metric.partition("/")
    beside = f"{split}/{'acc' if name == 'loss' else 'loss'}"
    rows = []
    for entry in ranking.entries:
        gap, chosen = entry.gap, entry.chosen
        other = Entry.average(chosen.values(beside)) if chosen else None
        rows.append(
            {
                "entry": entry.label,
                "peak lr": _tuned(entry),
                "seeds": str(len(entry.scores)),
                metric: "" if entry.mean is None else level(metric, entry.mean),
                "95% interval": " to ".join(level(metric, end) for end in entry.interval or ()),
                beside: "" if other is None else level(beside, other),
                "vs best": "" if gap.diff is None else difference(metric, gap.diff),
                "p": "" if gap.p_value is None else f"{gap.p_value:.2g}",
                "verdict": gap.verdict,
            }
        )
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    return headings, [[row[heading] for heading in headings] for row in rows]


def sentence(ranking: Ranking) -> str:
    """What won, by how much, and what cannot be told apart from it."""
    best, *others = ranking.entries
    if best.mean is None:
        return f"Nothing can be ranked: every entry {fate(ranking.entries)} at these rates."
    score = f"{ranking.metric} {level(ranking.metric, best.mean)}"
    scored = [entry for entry in others if entry.mean is not None]
    if not scored:
        why = (
            f"every other entry {fate(others)}" if others else "there is nothing to compare it with"
        )
        return f"{best.label} has {score} at these rates; {why}."
    second = scored[0]
    # The gap that the table shows: over the seeds that the two share.
    gap = ranking.sign * (
        second.gap.diff if second.gap.diff is not None else (second.mean or 0) - best.mean
    )
    size = f"{amount(ranking.metric, abs(gap))} {'ahead of' if gap > 0 else 'behind'}"
    lead = f"with {score}, {size if gap else 'level with'} {second.label}"
    if second.scores.keys() != best.scores.keys() and second.gap.seeds:
        lead += " on the seeds that they share"
    worse, close, unknown = (
        [entry.label for entry in scored if entry.gap.verdict == verdict]
        for verdict in ("worse", "inconclusive", "unknown")
    )
    if len(worse) == len(scored):
        gaps = "the gap is" if len(worse) == 1 else "every gap is"
        return f"{best.label} wins {lead}; at these rates, {gaps} larger than chance explains."
    clauses = []
    if close:
        clauses.append(f"it is not distinguishable from {listing(close, 'or')}")
    if worse:
        clauses.append(f"it {'does beat' if close else 'beats'} {listing(worse)}")
    if unknown:
        clauses.append(f"it shares too few seeds with {listing(unknown)} to tell")
    return f"{best.label} comes first {lead}; at these rates, {'; '.join(clauses)}."


def fate(entries: Sequence[Entry]) -> str:
    """Why these entries have no eligible rate."""
    candidates = [candidate for entry in entries for candidate in entry.candidates]
    return " or ".join(w for w in ("diverged", "failed") if any(getattr(c, w) for c in candidates))


def test(ranking: Ranking) -> str:
    kinds = {entry.gap.paired for entry in ranking.entries if entry.gap.p_value is not None}
    paired, welch = "a two-sided t-test paired by seed", "Welch's two-sided t-test"
    if len(kinds) == 2:
        return f"{paired} or, with no seed in common, {welch}"
    return welch if kinds == {False} else paired


def notes(ranking: Ranking, keys: CompareKeys) -> list[str]:
    """What weakens the ranking."""
    entries, metric, found = ranking.entries, ranking.metric, []
    name, tuning = metric.partition("/")[2], any(len(entry.candidates) > 1 for entry in entries)
    if not entries[0].scores:
        return []
    if all(len(each.runs) == 1 for entry in entries for each in entry.candidates):
        found.append("There is one run for each rate, so nothing is known of the noise.")
    if metric == ranking.tuned_on and not keys.metric.startswith("train/"):
        why = f"There is no test/{name}, so entries" if metric.startswith("val/") else "Entries"
        fix = "; trainer.test_fraction=0.1 holds out a test split" * bool(ours(ranking.runs))
        found.append(
            f"{why} are scored on {metric}, which also chose their rates. That flatters them{fix}."
        )
    if ranking.tuned_on != keys.metric and tuning:
        found.append(f"There is no val split, so rates were chosen on {ranking.tuned_on}.")
    if not tuning and len(entries) > 1 and keys.tune:
        found.append("Each entry ran at one rate, and the order may change at their best rates.")
    found += [
        f"The rates of {entry.label} share no seed, so each was judged on its own seeds."
        for entry in entries
        if entry.chosen and not entry.shared_seeds and min(entry.scores, default=0) >= 0
    ]
    if survivors := [e.label for e in entries if any(c.failed for c in e.candidates)]:
        found.append(f"A rate of {listing(survivors)} is not eligible: some of its seeds failed.")
    if unpaired := [entry.label for entry in entries if not entry.gap.paired]:
        others = listing(unpaired, "or")
        found.append(f"{entries[0].label} shares no seed with {others}, so the test is Welch's.")
    if any(e.gap.seeds and e.scores.keys() != entries[0].scores.keys() for e in entries):
        found.append("The entries' seeds differ, so the order comes from those that they share.")
    if ranking.rival:
        scored = f"tuned and scored on {OTHER_METRIC[name]}"
        found.append(f"Loss and accuracy disagree: {scored}, {ranking.rival} comes first.")
    return found


def excluded(comparison: Comparison) -> list[Excluded]:
    return comparison.found.excluded + [
        Excluded(run.folder, "skipped", run.lacks(metric)) for run, metric in comparison.unscored
    ]


def listing(names: Sequence[str], joint: str = "and", most: int | None = 6) -> str:
    if most and len(names) > most:
        names = [*names[: most - 1], console.count(len(names) - most + 1, "other")]
    return f" {joint} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def aligned(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table for the terminal."""
    lines = [[" ".join(cell.split()) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _tuned(entry: Entry) -> str:
    if not entry.chosen:
        return fate([entry])
    chosen = entry.chosen
    words = [f"x{chosen.rate:g}" if chosen.peak is None else f"{chosen.peak:.4g}"]
    if chosen.peak is None and not ours(chosen.runs):
        words = []
    if any(run.job.scheduler.kind == "adafactor" for run in ours(chosen.runs)):
        words = ["its own"]
    if entry.edge:
        words.append("(edge)")
    for key, value in chosen.tuned.items():
        varies = any(candidate.tuned.get(key) != value for candidate in entry.candidates)
        if varies and key not in ("optimizer.lr", "lr_scale"):
            words.append(f"{key.rpartition('.')[2]}={show(value)}")
    return " ".join(words)


def level(metric: str, value: float) -> str:
    return f"{value:.2%}" if is_accuracy(metric) else format_value(metric, value)


def amount(metric: str, value: float) -> str:
    return f"{100 * value:.2f} points" if is_accuracy(metric) else f"{value:.3g}"


def difference(metric: str, value: float) -> str:
    return f"{100 * value:+.2f} pt" if is_accuracy(metric) else f"{value:+.3g}"
