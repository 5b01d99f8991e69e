"""What is said of a ranking. A grid and a study claim different things, so each has its words."""

from runner.analysis.verdict import Ranking, Verdict
from runner.report import forecast_sentences, study_sentences, sweep_sentences
from runner.report.formatting import Quote

_UNFINISHED = ("interrupted", "running", "not started")


def headline(ranking: Ranking) -> str:
    if ranking.forecast:
        return forecast_sentences.headline(ranking, ranking.forecast)
    if ranking.study:
        return study_sentences.headline(ranking, ranking.study)
    return sweep_sentences.headline(ranking)


def caveats(ranking: Ranking, verdict: Verdict) -> list[str]:
    """What weakens the result, or could mislead."""
    if ranking.forecast:
        found = list(forecast_sentences.caveats(ranking, ranking.forecast))
    elif ranking.study:
        found = study_sentences.caveats(ranking, ranking.study)
    else:
        found = sweep_sentences.caveats(ranking, verdict.keys)
    if ranking.scored_at:
        step, last = ranking.scored_at
        found.append(f"The scores are from step {step:,g} of {last:,g}, not from the runs' end.")
    return [*found, *ranking.warnings]


def methods(ranking: Ranking, quote: Quote = str) -> str:
    """A paragraph for a paper."""
    if ranking.forecast:
        return forecast_sentences.methods(ranking, ranking.forecast, quote)
    if ranking.study:
        text = study_sentences.methods(ranking, ranking.study, quote)
    else:
        text = sweep_sentences.methods(ranking, quote)
    return f"{text} The intervals cover the choice of seed, not the sampling of the data."


def legend(ranking: Ranking) -> str:
    """What the words in the table's last column mean."""
    if ranking.forecast:
        return forecast_sentences.LEGEND if ranking.forecast["recommended"] else ""
    if ranking.study and ranking.study["tuned_keys"]:
        return f"{study_sentences.LEGEND} {study_sentences.KEYS_LEGEND}"
    return study_sentences.LEGEND if ranking.study else sweep_sentences.LEGEND


def next_step(ranking: Ranking, verdict: Verdict) -> tuple[str, str | None] | None:
    """A sentence, and the command that it introduces."""
    if not ranking.follow_up:
        return None
    if ranking.study:
        return study_sentences.follow_up(ranking.study), ranking.follow_up
    if any(run.status in _UNFINISHED for run in verdict.excluded):
        return "Finish the remaining runs before you add any.", None
    return sweep_sentences.FOLLOW_UP, ranking.follow_up
