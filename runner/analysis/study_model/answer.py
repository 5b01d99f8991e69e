"""What a study answers, as data in the metric's own units and direction."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from runner.analysis.study_model.grid import GRID_SPACING
from runner.analysis.study_model.regret import CAUTION, LEVEL, Fit
from runner.analysis.study_model.scores import Floats, Points
from runner.analysis.study_result import Call, Collapses

Interval = tuple[float, float]


@dataclass(frozen=True)
class Standing:
    entry: int
    verdict: Call
    # The lowest and the highest rate that it was run at. None if it has no rate to tune.
    covered: Interval | None
    # Whether its scan was cut short, and so may have stepped over a valley.
    coarse: bool
    # At any rate, the diverged ones too.
    full_runs: int
    # The rest is None or False if no full-length run went well. The rate is that of one that did.
    rate: float | None = None
    at_edge: bool = False
    # That run's values of the tuned keys.
    tuned: tuple[tuple[str, float], ...] = ()
    # The model's mean score at that rate and full length, collapses included, and a 95% interval.
    mean: float | None = None
    interval: Interval | None = None
    # By how much the entry's true best rate might beat that one.
    allowance: float | None = None
    # By how much any entry, at its best, might beat that one.
    bound: float | None = None
    # Its mean minus the best entry's. None for the best itself.
    diff: float | None = None
    diff_interval: Interval | None = None


@dataclass(frozen=True)
class Answer:
    # Best first. None is `best` until a full-length run has gone well.
    standings: list[Standing]
    # None if it is to be measured, and there is no full-length run yet.
    margin: float | None
    # By how much any entry, at its best rate, might beat the recommendation.
    bound: float | None
    decided: bool
    # The standard deviation over seeds near the best settings.
    noise: float | None
    # If so, the verdict rests on the full-length runs alone.
    short_runs_misled: bool
    collapses: Collapses | None
    # For `cost_to_reach`: what the rest of the scan would cost, the full-length runs near the best
    # settings, and the bound that they would give if the scan were complete.
    scan_cost: float = 0.0
    useful_runs: int = 0
    bound_if_scanned: float = 0.0

    def cost_to_reach(self, bound: float) -> float | None:
        """Roughly how many more full-length runs a bound this tight would cost."""
        if self.bound is None or bound <= 0:
            return None
        if self.bound <= bound:
            return 0.0
        more = self.useful_runs * max(0, (self.bound_if_scanned / bound) ** 2 - 1)
        return math.ceil(max(1.0, self.scan_cost + more))


def conclude(fit: Fit) -> Answer:
    order = [*fit.choices, *(entry for entry in fit.question.entries if entry not in fit.choices)]
    standings = [_standing(fit, entry) for entry in order]
    if not fit.choices:
        return Answer(standings, fit.margin, None, False, None, fit.misled, None)
    runs, seen = int(fit.nearby.sum()), int((fit.nearby & fit.runs.collapsed).sum())
    return Answer(
        standings,
        fit.margin,
        fit.bound,
        decided=fit.decided,
        noise=0.0 if fit.repeats_agree else fit.noise,
        short_runs_misled=fit.misled,
        collapses=Collapses(
            runs=runs, seen=seen, could_be=float(betaincinv(seen + 1, runs - seen, 0.95))
        ),
        scan_cost=sum(each.runs_left * each.lengths[0] for each in fit.coverage),
        useful_runs=fit.useful_runs,
        bound_if_scanned=max(fit.model_bound, fit.resolution),
    )


def _standing(fit: Fit, entry: int) -> Standing:
    own = [each for each in fit.observations if each.trial.entry == entry]
    ended = [each.trial for each in own if each.status in ("completed", "diverged")]
    rates = sorted({trial.rate for trial in ended if trial.rate})
    covered = (rates[0], rates[-1]) if rates else None
    coarse = fit.coverage[entry].runs_left > 0
    full_runs = sum(trial.length == 1 for trial in ended)
    if entry not in fit.choices:
        return Standing(entry, "inconclusive", covered, coarse, full_runs)

    column, sign = fit.choices[entry], fit.question.sign
    at = fit.grid[fit.contenders[[column]]]
    octaves, chosen = at.rate[0], ended[Points.of_trials(ended, fit.question).at(at).argmax()]
    limits = [*fit.coverage[entry].allowed, *np.log2(covered)] if covered else []
    at_edge = any(abs(octaves - limit) < GRID_SPACING for limit in limits)
    # A run that crashed is no cliff: its rate may be the better one.
    low, high = np.exp2(fit.coverage[entry].allowed)
    crashed = [o.trial.rate for o in own if o.status == "failed" and o.trial.rate]
    crashed_outside = covered is not None and any(
        low <= rate <= high and not covered[0] <= rate <= covered[1] for rate in crashed
    )
    scores = sign * fit.draws[:, column]
    diffs = None if column == fit.leader else scores - sign * fit.draws[:, fit.leader]
    well_tuned = not (at_edge or coarse or crashed_outside) and full_runs > 1
    # The interval that is shown beside `worse` must agree with it.
    behind = diffs is not None and _interval(sign * diffs)[0] > 0
    return Standing(
        entry,
        _verdict(fit, entry, may_be_worse=well_tuned and behind),
        covered,
        coarse,
        full_runs,
        chosen.rate,
        at_edge,
        chosen.tuned,
        float(scores.mean()),
        _interval(scores),
        max(fit.bound_of(fit.draws[:, column] - _at_best_rate(fit, entry)), fit.unexplored),
        _bound(fit, column),
        None if diffs is None else float(diffs.mean()),
        None if diffs is None else _interval(diffs),
    )


def _bound(fit: Fit, column: int) -> float | None:
    if fit.bound is None or column == fit.leader:
        return fit.bound
    return max(fit.bound, fit.bound_of(fit.draws[:, column] - fit.draws.min(axis=1)))


def _at_best_rate(fit: Fit, entry: int) -> Floats:
    """In each draw, the entry's lowest loss."""
    lowest: Floats = fit.draws[:, fit.grid.entry[fit.contenders] == entry].min(axis=1)
    return lowest


def _verdict(fit: Fit, entry: int, may_be_worse: bool) -> Call:
    """Of the entry at its best rate, wherever that is, against the recommendation."""
    if fit.choices[entry] == fit.leader:
        return "best"
    if fit.margin is None or fit.unexplored:
        return "inconclusive"
    behind = _at_best_rate(fit, entry) - fit.draws[:, fit.leader]
    risk = 1 - LEVEL
    # An entry that is best just short of a cliff may gain more there than a smooth curve shows.
    runs, rate = fit.runs, fit.grid.rate[fit.contenders[fit.choices[entry]]]
    cliff = (runs.entry == entry) & runs.broken & (runs.rate > rate) & (runs.rate < rate + 1.5)
    clear = max(fit.margin, runs.sensitivity if cliff.any() else 0.0) / 4
    # Bonferroni's correction, since any of the rivals might be wronged.
    if may_be_worse and np.quantile(behind, risk / (len(fit.choices) - 1)) > clear:
        return "worse"
    return "no_better" if -np.quantile(behind, risk) <= fit.margin else "inconclusive"


def _interval(draws: Floats) -> Interval:
    """Wider than the model's own 95%, for the reasons that the bound is."""
    mean = draws.mean()
    low, high = mean + CAUTION * (np.quantile(draws, [0.025, 0.975]) - mean)
    return float(low), float(high)
