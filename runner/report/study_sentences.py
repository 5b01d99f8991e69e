"""What is said of a study, which recommends an entry and bounds how far from the best it is."""

from collections import Counter

from runner.analysis.study_result import StudyResult
from runner.analysis.verdict import Ranking
from runner.base.console import count
from runner.report.formatting import Quote, about, amount, listing

LEGEND = (
    "“Worse”: shown to be behind the recommended entry, even at its own best rate. “No better”: "
    "shown not to beat it by more than the margin. “Inconclusive”: neither has been shown."
)


def headline(ranking: Ranking, study: StudyResult) -> str:
    best, margin, bound = study["entries"][0], study["margin"], study["bound"]
    if study["status"] != "completed":
        return f"There is no answer yet, after {count(study['runs'], 'run')}."
    if not study["recommended"]:
        return "Nothing can be recommended: no entry trained at any rate that was tried."
    choice = best["label"] + (f" at a rate of {best['lr']:.4g}" if best["lr"] else "")
    if margin is None or bound is None:
        return f"Undecided: {choice} leads, but these {study['runs']:,} runs give no bound."
    claim = "with 95% confidence, nothing that was tried beats it by more than"
    if study["decided"]:
        return f"Use {choice}: {claim} {amount(ranking.unit, margin)} in {ranking.metric}."
    return (
        f"Undecided: {choice} leads, and {claim} {amount(ranking.unit, bound)} in "
        f"{ranking.metric}, but the margin is {amount(ranking.unit, margin)}."
    )


def caveats(ranking: Ranking, study: StudyResult) -> list[str]:
    found, entries = [], ranking.entries
    if study["status"] != "completed":
        return []
    if rivals := study["contradicted_by"]:
        found.append(
            f"{ranking.second_metric} contradicts this: it puts {listing(rivals)} ahead of "
            f"{study['recommended']}. The val and test splits may be too small to agree."
        )
    if edges := [entry.label for entry in entries if entry.at_edge]:
        found.append(
            f"The best rate of {listing(edges)} is at the end of the range covered, so a rate "
            "outside it may be better."
        )
    if coarse := [entry["label"] for entry in study["entries"] if entry["coarse"]]:
        found.append(
            f"The budget allowed only a coarse scan of {listing(coarse)}, which widens the bound. "
            "Raise study.max_runs, or narrow study.lr_range."
        )
    if lost := [entry.label for entry in entries if not entry.chosen]:
        found.append(f"{listing(lost)} trained at no rate that was tried.")
    if failed := sum(point["status"] == "failed" for point in study["points"]):
        found.append(
            f"{count(failed, 'run')} failed. The same command in the same folder tries them again."
        )
    repeated = {entry.label: entry.scores for entry in entries if len(entry.scores) > 1}
    alike = [a for a in repeated if any(a != b and repeated[a] == repeated[b] for b in repeated)]
    if alike:
        found.append(
            f"{listing(alike)} repeat one another's scores exactly. Check that the keys which "
            "set them apart have an effect."
        )
    if repeated and all(len(set(scores.values())) == 1 for scores in repeated.values()):
        found.append(
            "The seed changed no score. If training is random, check that it uses the seed."
        )
    return found


def methods(ranking: Ranking, study: StudyResult, quote: Quote) -> str:
    entries, stages = study["entries"], Counter(point["stage"] for point in study["points"])
    ends = [end for entry in entries for end in entry["lr_range"] or ()]
    text = [
        f"We compared {listing([quote(entry['label']) for entry in entries], most=None)} for "
        f"{about(ranking, quote)}, by the final {quote(ranking.metric)} "
        f"({'lower' if ranking.sign > 0 else 'higher'} is better), "
        f"in {count(study['runs'], 'run')}."
    ]
    if ends:
        earlier = f", and {stages['reused']:,} earlier ones" if stages["reused"] else ""
        text.append(
            f"Each one's peak learning rate was tuned on its own, by a scan from {min(ends):.3g} "
            f"to {max(ends):.3g} that was refined around its best values "
            f"({count(stages['scan'] + stages['refine'], 'run')}{earlier}); a rate at which any "
            "seed diverged was not eligible."
        )
    if seeds := [entry["n"] for entry in entries if entry["n"]]:
        between = " to ".join(map(str, sorted({min(seeds), max(seeds)})))
        text.append(
            f"The tuned entries were then trained on {between} fresh seeds, shared between "
            "them. We report the mean over those, with 95% Student-t intervals that are "
            "Bonferroni-corrected for the number of entries. Each entry was "
            "compared with the leader by a t interval paired by seed, at planned numbers of seeds, "
            "with a one-sided level of 5% split among all looks and rivals, and with an allowance "
            "for imperfect tuning."
        )
    if (margin := study["margin"]) is not None:
        text.append(f"The margin, {amount(ranking.unit, margin)}, was fixed before that race.")
    return " ".join(text)
