"""Reading a range test, and drawing it."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from runner.base.files import write_bytes, write_json
from runner.base.metrics import Smoother
from runner.report import style


@dataclass(frozen=True)
class Reading:
    rates: Sequence[float]
    losses: Sequence[float]
    smoothed: Sequence[float]
    suggestion: float | None


def read_range(rates: Sequence[float], losses: Sequence[float]) -> Reading:
    """Suggests half the rate at the lowest smoothed loss, where training is about to break."""
    smoother = Smoother()
    for loss in losses:
        smoother.add(loss)
    smoothed, first = smoother.values, Smoother.SETTLING
    lowest = min(range(first, len(rates)), key=smoothed.__getitem__, default=None)
    suggestion = None
    if lowest and smoothed[lowest] < smoothed[first] - 0.02 * abs(smoothed[first]):
        suggestion = float(f"{rates[lowest] / 2:.2g}")
    return Reading(rates, losses, smoothed, suggestion)


def save(reading: Reading, folder: Path) -> None:
    with style.drawing():
        figure = style.new_figure(7, 4)
        axes = figure.subplots()
        axes.plot(
            reading.rates, reading.losses, color="#BBBBBB", linewidth=0.7, label="each update"
        )
        axes.plot(reading.rates, reading.smoothed, color=style.COLOURS[0], label="smoothed")
        if rate := reading.suggestion:
            axes.axvline(rate, color=style.COLOURS[1], linestyle="--", label=f"suggested: {rate:g}")
        if finite := [loss for loss in reading.smoothed if math.isfinite(loss)]:
            drop = max(finite[0] - min(finite), 0.05 * abs(finite[0]), 1e-12)
            axes.set_ylim(min(finite) - 0.3 * drop, finite[0] + drop)
        style.logarithmic(axes, "x")
        axes.set(xlabel="learning rate", ylabel="training loss")
        axes.set_title("range test")
        axes.legend()
        write_bytes(folder / "find_lr.png", style.png(figure))
    write_json(folder / "find_lr.json", {"format": 1, **asdict(reading)})
