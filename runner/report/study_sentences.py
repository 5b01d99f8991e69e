"""What is said of a study, which recommends an entry and bounds how far from the best it is."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from runner.analysis.study_model.tuned_key import TunedKey
from runner.analysis.study_result import WIDE_BOUND, StudyResult, task_label
from runner.analysis.verdict import Ranking
from runner.base.console import count
from runner.report.formatting import Quote, about, amount, listing

LEGEND = (
    "“Worse”: shown to be behind the recommended entry, even when best tuned. “No better”: "
    "shown not to beat it by more than the margin. “Inconclusive”: neither has been shown."
)
KEYS_LEGEND = (
    "Beside a tuned key's value are those that score within the margin of it, with the rate tuned "
    "again for each."
)


def headline(ranking: Ranking, study: StudyResult) -> str:
    best, margin, bound = study["entries"][0], study["margin"], study["bound"]
    spent, ended = full_runs(study["cost"]), study["status"] == "completed"
    if not study["recommended"]:
        if ended:
            return "Nothing can be recommended: no full-length run has a score."
        return f"There is no answer yet, after the cost of {spent}."
    choice = best["label"] + (f" at a rate of {best['lr']:.4g}" if best["lr"] else "")
    if best["tuned"]:
        choice += f" with {listing([f'{key}={value}' for key, value in best['tuned'].items()])}"
    anywhere = "any setting in the ranges" if study["tuned_keys"] else "any rate in the range"
    state = "Undecided" if ended else "Not finished"
    if margin is None or bound is None:
        return f"{state}: {choice} leads, but there is no bound while an entry has no score."
    lead = f"Use {choice}:" if study["decided"] else f"{state}: {choice} leads, and"
    return (
        f"{lead} with 95% confidence, no entry at {anywhere} beats it by more than "
        f"{_with_share(ranking, bound, f' in {ranking.metric}')}. "
        f"The margin is {_with_share(ranking, margin)}, and the cost was {spent}. "
        "This holds at this size of model and this length of run."
    )


def full_runs(cost: float) -> str:
    number = f"{cost:,.1f}".removesuffix(".0")
    return f"{number} full run" if number == "1" else f"{number} full runs"


def length_in_words(length: float) -> str:
    """`1/16 length`, `30% length` or `full length`."""
    share = Fraction(length).limit_denominator(1000)
    return (
        "full length"
        if share == 1
        else f"{share if share.numerator == 1 else f'{length:.0%}'} length"
    )


def _with_share(ranking: Ranking, value: float, unit: str = "") -> str:
    text, score = amount(ranking.unit, value) + unit, abs(ranking.entries[0].mean or 0)
    return f"{text} ({100 * value / score:.3g}% of its score)" if value < 10 * score else text


def follow_up(study: StudyResult) -> str:
    """What introduces the command that goes on."""
    narrower = study["decided"] and not study["forecast"]
    return f"For a bound of {WIDE_BOUND:.0%}:" if narrower else "To go on:"


def caveats(ranking: Ranking, study: StudyResult) -> list[str]:
    if study["status"] != "completed":
        return []
    return [
        *_about_the_bound(ranking, study),
        *_about_the_entries(ranking, study),
        *_about_the_keys(study),
    ]


def _about_the_bound(ranking: Ranking, study: StudyResult) -> Iterator[str]:
    if not study["decided"] and (more := study["cost_to_decide"]):
        yield f"A decision would cost about {full_runs(more)} more."
    if (more := study["cost_to_narrow"]) and study["noise"] and study["bound"]:
        yield (
            f"The bound is over {WIDE_BOUND:.0%} of the score, so a clearly better setting is not "
            f"ruled out. Seeds alone move the score by {amount(ranking.unit, study['noise'])} (one "
            f"standard deviation), and a bound of {WIDE_BOUND:.0%} would cost about "
            f"{full_runs(more)} more."
        )
    if not study["seeded"]:
        yield (
            "The script takes no seed, so the answer is about the one that it uses. The noise was "
            "estimated from the runs' scatter about the fitted curves."
        )
    if collapses := study["collapses"]:
        near = f"{count(collapses['runs'], 'full run')} near the recommended rate"
        if collapses["seen"]:
            yield f"{collapses['seen']} of the {near} collapsed, and its score counts that."
        else:
            yield (
                f"No collapse was seen in the {near}. One that strikes up to "
                f"{collapses['could_be']:.0%} of seeds could go unseen, and is not in the bound."
            )
    if study["short_runs_misled"]:
        yield (
            "Longer runs did no better than short ones, as when a model overfits. The verdict "
            "rests on the full-length runs alone."
        )


def _about_the_entries(ranking: Ranking, study: StudyResult) -> Iterator[str]:
    entries = ranking.entries
    if rivals := study["contradicted_by"]:
        yield (
            f"{ranking.second_metric} contradicts this: it puts {listing(rivals)} ahead of "
            f"{study['recommended']}. The val and test splits may be too small to agree."
        )
    if edges := [entry.label for entry in entries if entry.at_edge]:
        yield (
            f"The best rate of {listing(edges)} is at the end of the range covered, so a rate "
            "outside it may be better."
        )
    if coarse := [entry["label"] for entry in study["entries"] if entry["coarse"]]:
        yield (
            f"The budget allowed only a coarse scan of {listing(coarse)}, which widens the bound. "
            "Raise study.max_runs, or narrow study.lr_range."
        )
    if lost := [entry.label for entry in entries if entry.mean is None]:
        yield f"No full-length run of {listing(lost)} has a score."
    if failed := [point for point in study["points"] if point["status"] == "failed"]:
        text = (
            f"{count(len(failed), 'run')} failed. The same command in the same folder retries them."
        )
        ranges = {entry["label"]: entry["lr_range"] for entry in study["entries"]}
        if any(
            p["lr"] and (r := ranges[p["label"]]) and not r[0] <= p["lr"] <= r[1] for p in failed
        ):
            text += " The answer does not cover rates beyond the last that ran to its end."
        yield text
    repeated = [
        c for entry in entries for c in entry.candidates if c.mean is not None and c.runs[1:]
    ]
    if repeated and all(len({run.score for run in each.runs}) == 1 for each in repeated):
        yield "The seed changed no score. If training is random, check that it uses the seed."


def _about_the_keys(study: StudyResult) -> Iterator[str]:
    for key in study["tuned_keys"]:
        name, ends = key["name"], [key["low"], key["high"]]
        if idle := [e["label"] for e in study["entries"] if e["sensitivity"].get(name) == ends]:
            yield (
                f"{name} makes no difference beyond the margin for {listing(idle)}: by the fitted "
                "curves, any value in its interval will do."
            )
        if edges := [e["label"] for e in study["entries"] if name in e["tuned_at_edge"]]:
            yield (
                f"The best {name} of {listing(edges)} is at an end of its interval. If the key can "
                "go further, a value outside the interval may be better."
            )
    unusable = {point["status"] for point in study["points"]} & {"refused", "failed"}
    if study["tuned_keys"] and unusable:
        yield "The answer does not cover any part of the intervals where no run can be trained."


def methods(ranking: Ranking, study: StudyResult, quote: Quote) -> str:
    entries = study["entries"]
    lengths = Counter(p["length"] for p in study["points"] if p["status"] != "refused")
    runs = [
        f"{number:,} at {length_in_words(length)}" for length, number in sorted(lengths.items())
    ]
    task = f" ({quote(task_label(study['task']))})" if study["task"] else ""
    text = [
        f"We compared {listing([quote(entry['label']) for entry in entries], most=None)} for "
        f"{about(ranking, quote)}{task}, by the final {quote(ranking.metric)} "
        f"({'lower' if ranking.sign > 0 else 'higher'} is better), "
        f"in {count(lengths.total(), 'run')} ({listing(runs or ['none'], most=None)})."
    ]
    if reused := sum(point["stage"] == "reused" for point in study["points"]):
        text.append(f"Of those, {reused:,} came from earlier experiments.")
    if lengths.keys() - {1}:
        text.append("A shorter run had the whole schedule, drawn over fewer updates.")
    if ends := [end for entry in entries for end in entry["lr_range"] or ()]:
        text.append(
            f"Each entry's peak learning rate was tuned on its own, from {min(ends):.3g} to "
            f"{max(ends):.3g}."
        )
    for key in (TunedKey(**interval) for interval in study["tuned_keys"]):
        own = {point["label"]: None for point in study["points"] if key.name in point["tuned"]}
        tuned_for = listing(list(map(quote, own)) or ["no entry"], most=None)
        text.append(f"We also tuned {replace(key, name=quote(key.name))}, for {tuned_for}.")
    costs = [f"{quote(entry['label'])} {entry['cost']:,.1f}" for entry in entries]
    text.append(f"Counted in full-length runs, the entries got: {listing(costs, most=None)}.")
    seeds = (
        "Runs after the scan each had a new seed." if study["seeded"] else "All runs had one seed."
    )
    varied = "entry, rate, tuned keys" if study["tuned_keys"] else "entry, rate"
    text.append(
        study["earlier_method"]
        or f"{seeds} One Gaussian process was fitted to the scores over {varied} and length. We "
        "report its posterior mean at full length and each entry's chosen setting, with a 95% "
        "interval. The bound is an upper quantile of the posterior of the recommendation's regret: "
        "how far its score is behind that of the best entry at its best setting."
    )
    if (margin := study["margin"]) is not None:
        text.append(f"The margin was {amount(ranking.unit, margin)}.")
    return " ".join([*text, "The result holds at this size of model and length of run."])
