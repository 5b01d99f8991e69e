"""A table of real runs in place of training, and how a study fares against its known truth."""

import csv
import io
import math
import tempfile
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

import runner

TABLES = Path(__file__).parent / "tables"
# A loss of this or more is a divergence, and counts as this in a mean. Chance is 2.3.
_CEILING = 3.0

Train = Callable[[Mapping[str, Any]], float]


class Truth(Protocol):
    # Each entry's lowest mean, at its best rate.
    best: dict[str, float]

    def mean(self, entry: str, rate: float) -> float: ...

    def trainer(self, number: int) -> Train:
        """For one study. Each has other luck."""


class Table:
    """Its means are the truth: joined by lines in log(rate), and rising past its ends."""

    def __init__(self, path: Path) -> None:
        with path.open(newline="") as file:
            rows = list(csv.DictReader(file))
        entries = sorted({row["scheduler"] for row in rows})
        rows.sort(key=lambda row: (row["scheduler"], float(row["lr"]), int(row["seed"])))
        self._logs = np.log(sorted({float(row["lr"]) for row in rows}))
        losses = np.array([float(row["val/loss"]) for row in rows])
        losses = np.where(losses < _CEILING, losses, np.nan).reshape(
            len(entries), len(self._logs), -1
        )
        means = np.nan_to_num(losses, nan=_CEILING).mean(axis=2)
        self._means = dict(zip(entries, means, strict=True))
        self._deviations = dict(zip(entries, losses - means[..., None], strict=True))
        self.best = {entry: float(own.min()) for entry, own in self._means.items()}

    def mean(self, entry: str, rate: float) -> float:
        inside = float(np.clip(math.log(rate), self._logs[0], self._logs[-1]))
        beyond = abs(math.log(rate) - inside)
        return float(np.interp(inside, self._logs, self._means[entry])) + beyond / 2

    def trainer(self, number: int) -> Train:
        """A run is the truth plus a real run's deviation, at the nearest rate of the table.

        Each seed stands for one of the table's, drawn with replacement.
        """

        def train(params: Mapping[str, Any]) -> float:
            entry, rate = params["scheduler"], params["lr"]
            nearest = self._deviations[entry][np.abs(self._logs - math.log(rate)).argmin()]
            seed = np.random.default_rng([number, params["seed"]]).integers(len(nearest))
            return self.mean(entry, rate) + float(nearest[seed])

        return train


@dataclass(frozen=True)
class Marks:
    """One search, marked against the truth."""

    runs: int
    margin: float
    decided: bool
    # By how much the truly best entry, at its best rate, beats the recommendation.
    regret: float
    # None if it gives no bound.
    within_bound: bool | None = None
    # It called an entry worse that is at least as good as the recommended one.
    unfair: bool = False
    # For each entry that is over two margins behind, whether it was called worse.
    caught: tuple[bool, ...] = ()
    # Whether the recommendation's own interval holds its true mean. None if it has none.
    held: bool | None = None

    @property
    def wrong(self) -> bool:
        return self.decided and self.regret > self.margin


def mark(
    truth: Truth, entry: str, rate: float, runs: int, margin: float, worse: list[str], **more: Any
) -> Marks:
    lowest = min(truth.best.values())
    far = [name for name, best in truth.best.items() if 2 * margin < best - lowest < math.inf]
    regret, bound = truth.mean(entry, rate) - lowest, more.get("bound")
    return Marks(
        runs,
        margin,
        more.get("decided", True),
        regret,
        within_bound=None if bound is None else regret <= bound,
        unfair=any(truth.best[name] <= truth.best[entry] for name in worse),
        caught=tuple(name in worse for name in far),
        held=more.get("held"),
    )


def starting_rates(studies: int) -> list[float]:
    return [float(rate) for rate in np.geomspace(0.0003, 0.3, studies)]


def replay_study(truth: Truth, number: int, start: float, *overrides: str) -> Marks:
    words = [f"scheduler={','.join(truth.best)}", f"lr={start}", "study.report=false", *overrides]
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        found = runner.run_study(*words, f"hydra.sweep.dir={folder}", train=truth.trainer(number))
    best = found["entries"][0]
    worse = [entry["label"] for entry in found["entries"] if entry["verdict"] == "worse"]
    claims = {"decided": found["decided"], "bound": found["bound"]}
    if ends := best["ci95"]:
        mean = truth.mean(best["label"], best["lr"]) * (-1 if "compare.mode=max" in words else 1)
        claims["held"] = ends[0] - 1e-9 <= mean <= ends[1] + 1e-9
    return mark(truth, best["label"], best["lr"], found["runs"], found["margin"], worse, **claims)
