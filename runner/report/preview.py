"""A schedule's curve before any training, in the terminal and as a picture."""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.base.files import write_bytes
from runner.report import style
from runner.schedules.schedule import Schedule

_SAMPLES = 2000
_ROWS = 5
_BLOCKS, _PLAIN_BLOCKS = " ▁▂▃▄▅▆▇█", " ...:::##"


@dataclass(frozen=True)
class Sketch:
    label: str
    steps: list[int]
    rates: list[float]
    depends_on_training: bool

    @classmethod
    def of(cls, label: str, schedule: Schedule) -> "Sketch":
        stride = -(-schedule.end // _SAMPLES)
        peak = min(schedule.params.warmup, schedule.end - 1)
        times = sorted({*range(0, schedule.end, stride), peak, schedule.end - 1})
        rates = [schedule(t) for t in times]
        return cls(label, [t + 1 for t in times], rates, bool(schedule.shape.monitors))

    @property
    def length(self) -> int:
        return self.steps[-1]


def in_terminal(sketch: Sketch) -> str:
    width = max(20, min(shutil.get_terminal_size().columns, 100) - 14)
    rates, top = sketch.rates, max(sketch.rates)
    columns = [rates[column * len(rates) // width] for column in range(width - 1)] + rates[-1:]
    eighths = [round(rate / top * _ROWS * 8) if top else 0 for rate in columns]
    blocks = _BLOCKS if "utf" in (sys.stdout.encoding or "").lower() else _PLAIN_BLOCKS
    lines = []
    for row in reversed(range(_ROWS)):
        mark = {_ROWS - 1: f"{top:.3g}", 0: "0"}.get(row, "")
        bars = "".join(blocks[max(0, min(8, height - 8 * row))] for height in eighths)
        lines.append(f"{mark:>10} |{bars}".rstrip())
    return "\n".join([*lines, f"{'step':>10}  1{sketch.length:>{width - 1},}"])


def draw(sketches: Sequence[Sketch], path: Path) -> None:
    labels = [
        f"{s.label} (depends on training)" if s.depends_on_training else s.label for s in sketches
    ]
    looks = style.looks(labels)
    with style.drawing():
        figure = style.new_figure(11, 4.2 + 0.22 * (len(labels) // 4))
        axes = figure.subplots()
        for label, sketch in zip(labels, sketches, strict=True):
            kind = looks[label].points if sketch.length == 1 else looks[label].line
            axes.plot(sketch.steps, sketch.rates, **kind)
        axes.set_title("learning rate")
        style.label_steps(axes)
        style.legend(figure, looks)
        write_bytes(path, style.png(figure))
