"""The rate above which runs break down. Its trend may cross that of the best rate."""

import numpy as np

from runner.analysis.forecast.trend import Trend, extrapolate
from runner.analysis.study_model.scores import Floats, Runs

# Of the headroom: the octaves from the best rate up to the cliff.
_HEADROOM = Trend(0, 0.3, 0.05, 0.15)


def headroom(
    runs: Runs, entry: int, best: Floats, places: Floats, ahead: Floats, random: np.random.Generator
) -> tuple[Floats, Floats]:
    """Draws of one entry's headroom in its largest runs, and of its change at each distance ahead.

    `best` is its best rate, by draw and place. The headroom is infinite if no run broke down.
    """
    worked, sound = np.full(len(places), -np.inf), runs.finite & ~runs.broken
    broke = np.full(len(places), np.inf)
    for column, place in enumerate(places):
        own = (runs.entry == entry) & (runs.length == place)
        worked[column] = runs.rate[own & sound].max(initial=-np.inf)
        broke[column] = runs.rate[own & ~sound & (runs.rate > worked[column])].min(initial=np.inf)
    if not (known := np.isfinite(worked) & np.isfinite(broke)).any():
        return np.full(len(best), np.inf), np.zeros((len(best), len(ahead)))
    cliffs = random.uniform(worked[known], broke[known], (len(best), known.sum()))
    room = np.maximum(cliffs - best[:, known], 0)
    largest = np.maximum(room[:, -1], worked[-1] - best[:, -1])
    return largest, extrapolate(room, places[known], ahead, _HEADROOM, random)
