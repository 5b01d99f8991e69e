"""How our figures look, and turning one into a file."""

import io
import logging
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from PIL import Image

from runner.base.metrics import is_accuracy
from runner.store.overwrite_guard import PNG_METADATA

# Okabe and Ito's colours, then Paul Tol's muted ones. No fifteen colours are distinct to
# everyone, so dashes and markers differ too.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#332288", "#882255", "#999933", "#117733", "#AA4499", "#44AA99", "#CC6677", "#888888"),
)
_MARKERS = "os^DvP*"
_DASHES = ("-", "--", ":")

_SETTINGS = {
    # A `$` in a user's name is a dollar sign.
    "text.parse_math": False,
    "font.size": 9,
    # Journals refuse the default, Type 3.
    "pdf.fonttype": 42,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#E6E6E6",
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "lines.markersize": 5,
}


@dataclass(frozen=True)
class Look:
    colour: str
    marker: str
    dashes: str

    @property
    def line(self) -> dict[str, Any]:
        return {"color": self.colour, "linestyle": self.dashes}

    @property
    def points(self) -> dict[str, Any]:
        return {**self.line, "marker": self.marker}


def looks(labels: Sequence[str]) -> dict[str, Look]:
    return {
        label: Look(COLOURS[i % len(COLOURS)], _MARKERS[i % 7], _DASHES[i // 7 % 3])
        for i, label in enumerate(labels)
    }


@contextmanager
def drawing() -> Iterator[None]:
    """Our style, whatever a matplotlibrc says."""
    logging.getLogger("fontTools").setLevel(logging.WARNING)
    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        warnings.filterwarnings("ignore", category=RuntimeWarning)
        yield


def new_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def png(figure: Figure, dpi: int = 150, small: bool = False) -> bytes:
    """`small` uses a palette, for a third of the size."""
    buffer = io.BytesIO()
    # No use compressing what is read back at once.
    how = {"compress_level": 0} if small else {}
    settled(figure).savefig(buffer, format="png", dpi=dpi, metadata=PNG_METADATA, pil_kwargs=how)
    if small:
        image = Image.open(buffer).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
        image.save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def for_a_paper(figure: Figure) -> dict[str, bytes]:
    """By suffix."""
    files = {"png": png(figure, dpi=200)}
    for kind in ("pdf", "svg"):
        figure.savefig(buffer := io.BytesIO(), format=kind)
        files[kind] = buffer.getvalue()
    return files


def settled(figure: Figure) -> Figure:
    """Laid out for good, and without any tick label that would touch the one before it."""
    # Without a canvas of its own, a figure makes a renderer for each text that it measures.
    renderer = FigureCanvasAgg(figure).get_renderer()
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        # Not "none", which leaves a stand-in for which each file is drawn twice.
        figure.set_layout_engine(None)
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            (low, high), last = sorted(axis.get_view_interval()), None
            kept: list[float] = []
            for place, label in zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=False):
                box = label.get_window_extent(renderer).padded(2 if axis is axes.xaxis else -1)
                if low <= place <= high and not (last and box.overlaps(last)):
                    kept, last = [*kept, place], box
            # Fixed, since another resolution or format would choose its ticks anew.
            axis.set_major_locator(FixedLocator(kept))
    return figure


def legend(figure: FigureBase, shown: dict[str, Look], extra: Sequence[Line2D] = ()) -> None:
    handles = [*(Line2D([], [], **look.points) for look in shown.values()), *extra]
    # A leading underscore would hide an entry.
    labels = [" " + wrapped(label) for label in shown] + [str(line.get_label()) for line in extra]
    widest = max(len(line) for label in labels for line in label.splitlines())
    columns = max(1, min(len(labels), 135 // (widest + 8)))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, handlelength=3)


def wrapped(text: str, width: int = 34) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    if len(text) > 2 * width:
        text = f"{text[: width - 6]} … {text[6 - width :]}"
    return textwrap.fill(text, width) or " "


def logarithmic(axes: Axes, which: str) -> None:
    """A log scale with plain numbers, at 1, 2 and 5 if it spans few decades."""
    axes.set(**{f"{which}scale": "log"})
    axis: Axis = getattr(axes, f"{which}axis")
    low, high = axis.get_data_interval()
    span = high / low if low > 0 else 1e9
    if span < 4:
        axis.set_major_locator(MaxNLocator(5))
    else:
        steps = (1, 2, 5) if span < 40 else (1, 3) if span < 1000 else (1,)
        axis.set_major_locator(LogLocator(subs=steps, numticks=7 if span > 1e5 else 99))
    axis.set_major_formatter(FuncFormatter(lambda value, _: plain(value)))
    axis.set_minor_formatter(NullFormatter())


def plain(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def scale_metric(axes: Axes, metric: str) -> None:
    """Percentages for an accuracy; a log scale for positive values that span a wide range."""
    low, high = axes.yaxis.get_data_interval()
    if is_accuracy(metric):
        as_percent(axes.yaxis)
    elif low > 0 and high / low > 4:
        logarithmic(axes, "y")


def as_percent(axis: Axis) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:.4g}%"))


def label_steps(axes: Axes) -> None:
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: plain(value)))
