"""What is said of a grid of runs, whose entries were compared by t-tests."""

from runner.analysis.ranking import OTHER_METRIC
from runner.analysis.verdict import Ranking
from runner.config.sections import CompareKeys
from runner.report.formatting import Quote, about, amount, listing, score
from runner.report.table import why_unscored

FOLLOW_UP = (
    "Other rates, or more seeds, may change this. To tune each entry and get an answer with a "
    "bound, starting from these runs:"
)
LEGEND = "“Inconclusive” does not mean equal: a few seeds detect only a large difference."


def headline(ranking: Ranking) -> str:
    """What won, by how much, and what cannot be told apart from it."""
    best, *others = ranking.entries
    if best.mean is None:
        return f"Nothing can be ranked: every entry {why_unscored(ranking.entries)} at these rates."
    result = f"{ranking.metric} {score(ranking.unit, best.mean)}"
    scored = [entry for entry in others if entry.mean is not None]
    if not scored:
        why = "there is nothing to compare it with"
        if others:
            why = f"every other entry {why_unscored(others)}"
        return f"{best.label} has {result} at these rates; {why}."
    second = scored[0]
    # The gap that the table shows: over the seeds that the two share.
    diff = (second.mean or 0) - best.mean if second.gap.diff is None else second.gap.diff
    gap = ranking.sign * diff
    size = f"{amount(ranking.unit, abs(gap))} {'ahead of' if gap > 0 else 'behind'}"
    lead = f"with {result}, {size if gap else 'level with'} {second.label}"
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


def caveats(ranking: Ranking, keys: CompareKeys) -> list[str]:
    entries, metric, found = ranking.entries, ranking.metric, []
    name, tuning = metric.partition("/")[2], any(len(entry.candidates) > 1 for entry in entries)
    if not entries[0].scores:
        return []
    if all(len(each.runs) == 1 for entry in entries for each in entry.candidates):
        found.append("There is one run for each rate, so nothing is known of the noise.")
    if metric == ranking.tuned_on and not keys.metric.startswith("train/"):
        why = f"There is no test/{name}, so entries" if metric.startswith("val/") else "Entries"
        fix = "; trainer.test_fraction=0.1 holds out a test split" if ranking.built_in else ""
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
        if entry.tuned_unpaired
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


def methods(ranking: Ranking, quote: Quote) -> str:
    labels = listing([quote(entry.label) for entry in ranking.entries], most=None)
    peaks = sorted({run.trial.rate for run in ranking.runs if run.trial.rate is not None})
    seeds = sorted({len(entry.scores) for entry in ranking.entries if entry.scores} or {0})
    text = [f"We compared {labels} for {about(ranking, quote)}."]
    if not peaks:
        text.append("Each ran at its own rates.")
    elif len(peaks) == 1:
        text.append(f"The peak learning rate was {peaks[0]:.3g}, and was not tuned.")
    else:
        text.append(
            f"Each one's peak learning rate was chosen from a grid between {peaks[0]:.3g} and "
            f"{peaks[-1]:.3g}, by its mean final {quote(ranking.tuned_on)}; a rate at which any "
            "seed diverged or failed was not eligible."
        )
    text.append(
        f"We report the mean final {quote(ranking.metric)} over "
        f"{listing(list(map(str, seeds)), 'or')} seeds, with its 95% Student-t interval."
    )
    if ranking.pairs:
        text.append(
            f"Each was compared with the best by {_test_name(ranking)}, at the 5% level, "
            f"Bonferroni-corrected for the number of pairs ({ranking.pairs})."
        )
    return " ".join([*text, "The result holds at the rates tried."])


def _test_name(ranking: Ranking) -> str:
    kinds = {entry.gap.paired for entry in ranking.entries if entry.gap.p_value is not None}
    paired, welch = "a two-sided t-test paired by seed", "Welch's two-sided t-test"
    if len(kinds) == 2:
        return f"{paired} or, with no seed in common, {welch}"
    return welch if kinds == {False} else paired
