"""What is said of a forecast, which is about a run that nobody has trained."""

from collections import Counter
from collections.abc import Iterator

from runner.analysis.study_model.target import FEW_PASSES
from runner.analysis.study_result import ForecastTarget, StudyResult, task_label
from runner.analysis.verdict import Ranking
from runner.base.console import count
from runner.report.formatting import Quote, about, amount, listing, score, sizes
from runner.report.study_sentences import full_runs

LEGEND = (
    "Every figure is for the target. The peak lr is the rate with the best expected score, and its "
    "band is where the best rate lies. “Worse”: behind the recommended entry, even when best "
    "tuned. “No better”: does not beat it by more than the margin. “Inconclusive”: either may hold."
)


def headline(ranking: Ranking, study: StudyResult) -> str:
    target, largest = sizes(study, "value"), sizes(study, "largest")
    cost = f" The cost was {full_runs(study['cost'])} of that size." if study["cost"] else ""
    if not study["recommended"]:
        if study["status"] != "completed":
            return f"There is no forecast for {target} yet, from runs of up to {largest}.{cost}"
        return f"Cannot forecast {target} from runs of up to {largest}: {study['declined']}.{cost}"
    best, unit = study["entries"][0], ranking.unit
    low, high = (score(unit, end) for end in best["ci95"] or ())
    slowest, fastest = best["lr_ci95"] or (0, 0)
    rival = "entry that has a forecast" if _left_out(study) else "entry at any rate"
    label, rival = (f"{best['label']} at ", rival) if study["entries"][1:] else ("", "other rate")
    tuned = [f"{key}={value}" for key, value in best["tuned"].items()]
    return (
        f"{'Forecast' if study['status'] == 'completed' else 'Not finished. So far, the forecast'} "
        f"for {target}: use {label}a rate of {best['lr']:.3g}"
        f"{f' with {listing(tuned)}' if tuned else ''}. With 95% confidence, its best rate there "
        f"is between {slowest:.3g} and {fastest:.3g}, its {ranking.metric} will be between {low} "
        f"and {high}, and no {rival} beats it by more than {amount(unit, study['bound'] or 0)}. "
        f"No run was larger than {largest}.{cost}"
    )


def _left_out(study: StudyResult) -> dict[str, list[str]]:
    """The entries' labels, by the reason."""
    labels: dict[str, list[str]] = {}
    for entry in study["entries"]:
        if entry["left_out"]:
            labels.setdefault(entry["left_out"], []).append(entry["label"])
    return labels


def caveats(ranking: Ranking, study: StudyResult) -> Iterator[str]:
    if study["status"] != "completed":
        return
    if failed := sum(point["status"] == "failed" for point in study["points"]):
        yield f"{count(failed, 'run')} failed. The same command in the same folder retries them."
    if not study["recommended"]:
        if study["cost"] and study["cost"] > study["max_runs"] - 1:
            yield "The budget ran out. With a higher study.max_runs there may be a forecast."
        yield from _best_of_the_largest(ranking, study)
        return
    passes = study["targets"][0]["passes"]
    assumes = "the same batch size and data as these runs"
    if not study["cost"]:
        assumes = f"that each score is from the end of a whole schedule. It assumes {assumes}"
    if passes is None:
        assumes += f", and at most about {FEW_PASSES} passes over that data"
    yield f"The forecast assumes {assumes}. It cannot foresee a failure that only large runs have."
    if passes and passes > FEW_PASSES:
        yield (
            f"The target makes {passes:,.0f} passes over its data. It may overfit where these runs "
            "did not, so the score's band is wider."
        )
    for target in study["targets"]:
        yield _check(ranking, study, target)
    for reason, labels in _left_out(study).items():
        who = "each" if labels[1:] else "it"
        yield f"There is no forecast for {listing(labels)}, which may be better: {who} {reason}."
    if study["tuned_keys"]:
        names = listing([key["name"] for key in study["tuned_keys"]])
        yield f"{names} stays as it was best in the largest runs. The forecast does not move it."
    if not study["seeded"]:
        yield "The script takes no seed, so the forecast is about the one that it uses."


def _best_of_the_largest(ranking: Ranking, study: StudyResult) -> Iterator[str]:
    scored = [
        ((-(point["size"] or 0), -point["length"], ranking.sign * point["score"]), number)
        for number, point in enumerate(study["points"])
        if point["score"] is not None and point["lr"]
    ]
    if scored:
        best = study["points"][min(scored)[1]]
        yield (
            f"Of the largest runs that have a score, the best was {best['label']} at a rate of "
            f"{best['lr']:.3g}, with {score(ranking.unit, best['score'] or 0)}. That is one run, "
            "and need not hold at the target."
        )


def _check(ranking: Ranking, study: StudyResult, target: ForecastTarget) -> str:
    wanted = study["recommended"], target["key"]
    check = next(each for each in study["checks"] if (each["label"], each["key"]) == wanted)
    rate, scores = check["lr"], check["score"]
    text = (
        f"Check: made again without the runs of {sizes(study, 'largest', target)}, the forecast "
        f"for those was a best rate of {rate['low'][0]:.3g} to {rate['high'][0]:.3g}"
    )
    seen = f"{rate['median'][1]:.3g}"
    if not scores:
        return (
            f"{text}. They showed {seen}. The score's trend is unchecked: that takes three sizes."
        )
    low, high = (score(ranking.unit, ends[0]) for ends in (scores["low"], scores["high"]))
    shown = score(ranking.unit, scores["median"][1])
    return f"{text} and a score of {low} to {high}. They showed {seen} and {shown}."


def methods(ranking: Ranking, study: StudyResult, quote: Quote) -> str:
    labels = listing([quote(entry["label"]) for entry in study["entries"]], most=None)
    task = f" ({quote(task_label(study['task']))})" if study["task"] else ""
    counts = Counter(
        (point["size"], point["length"])
        for point in study["points"]
        if point["status"] != "refused"
    )
    runs = [
        f"{number:,} at {quote(_cell(study, *cell))}" for cell, number in sorted(counts.items())
    ]
    text = (
        f"We forecast the best peak learning rate and the final {quote(ranking.metric)} of "
        f"{labels} at {quote(sizes(study, 'value'))}, for {about(ranking, quote)}{task}. It rests "
        f"on {count(counts.total(), 'run')} ({listing(runs or ['none'], most=None)}), each with "
        "its whole schedule. One Gaussian process was fitted to their scores over entry, rate and "
        "size. Each draw from it gave a best rate and a best score at each size. We continued the "
        "rate as a power law and the score as a power law with a floor, both with exponents that "
        "may drift. The bands are the central 95% of those draws. As a check, the forecast was "
        "made again without the largest runs, and compared with them."
    )
    return f"{text} No forecast is given: {study['declined']}." if study["declined"] else text


def _cell(study: StudyResult, size: float | None, length: float) -> str:
    values = {t["key"]: t["value"] * length if t["is_length"] else size for t in study["targets"]}
    return " ".join(f"{key}={value:.6g}" for key, value in values.items())
