"""The default study on the clock, beside that of the last release."""

import compileall
import io
import json
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.measure import ROOT, measure, table

_LAST_RELEASE = "72a2167"
# The bound that its default study reached.
_MARGIN = 0.132


class _Timing(NamedTuple):
    seconds: float
    # Those in which no run was in its training loop: before the first, between, after the last.
    outside: tuple[float, ...]
    # What it would take if every worker trained without a pause from the first loop to the last.
    at_best: float
    runs: int
    updates: int
    bound: float


def _time_once(words: list[str], environment: Mapping[str, str]) -> _Timing:
    with tempfile.TemporaryDirectory() as name:
        words = ["study", *words, "hydra.sweep.dir=study"]
        began = time.time()
        done = measure("runner", words, Path(name), environment=environment)
        folder = Path(name, "study")
        steps = [json.loads(path.read_text())["steps"] for path in folder.glob("*/summary.json")]
        bound = json.loads((folder / "study.json").read_text())["bound"]
        outside: tuple[float, ...] = ()
        at_best = done.seconds
        if not environment:
            manifest = json.loads((folder / "sweep.json").read_text())
            loops = sorted(_loops(folder, manifest))
            before, _, after = outside = _outside(loops, began, done.seconds)
            at_best = before + sum(b - a for a, b in loops) / manifest["workers"] + after
    timing = _Timing(done.seconds, outside, at_best, len(steps), sum(steps), bound)
    print(timing, file=sys.stderr)
    return timing


def _loops(folder: Path, manifest: Mapping[str, Any]) -> Iterator[tuple[float, float]]:
    """When each stack or lone run began and left its loop. One that wholly diverged has none."""
    for unit in manifest["units"]:
        completed = []
        for run in (folder / manifest["runs"][number]["folder"] for number in unit["runs"]):
            summary = json.loads((run / "summary.json").read_text())
            if summary["status"] == "completed":
                end = (run / "metrics.jsonl").stat().st_mtime
                seconds = summary["examples_seen"] / summary["examples_per_second"]
                completed.append((-summary["steps"], end, seconds))
        if completed:
            # The longest runs write their last rows in turn, right after the loop.
            _, end, seconds = min(completed)
            yield end - seconds, end


def _outside(loops: list[tuple[float, float]], began: float, seconds: float) -> tuple[float, ...]:
    gaps, reached = [], began
    for start, end in loops:
        gaps.append(max(0, start - reached))
        reached = max(reached, end)
    return gaps[0], sum(gaps[1:]), began + seconds - reached


def _check_out(folder: Path) -> dict[str, str]:
    """Returns the environment in which `runner` is the last release."""
    archive = subprocess.run(["git", "archive", _LAST_RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"study-speed needs a clone that has the commit {_LAST_RELEASE}.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    compileall.compile_dir(folder / "runner", quiet=1)
    return {"PYTHONPATH": str(folder)}


def _row(words: list[str], repeats: int, old: _Timing) -> list[str]:
    """Medians."""
    new = [_time_once(words, {}) for _ in range(repeats)]
    seconds = [timing.seconds for timing in new]
    parts = zip(*(timing.outside for timing in new), strict=True)
    return [
        f"`{' '.join(words)}`",
        f"{median(timing.runs for timing in new):.0f}",
        f"{median(timing.updates for timing in new):,.0f}",
        f"{median(timing.bound for timing in new):.3g}",
        f"{median(seconds):.3g} ({min(seconds):.3g}–{max(seconds):.3g})",
        f"{old.seconds / median(seconds):.2f}",
        f"{median(sum(timing.outside) / timing.seconds for timing in new):.0%}",
        " + ".join(f"{median(part):.1f}" for part in parts),
        f"{old.seconds / median(timing.at_best for timing in new):.2f}",
        f"{median((t.outside[0] + t.outside[-1]) / t.at_best for t in new):.0%}",
    ]


def compare(repeats: int, folder: Path) -> None:
    # Once, since it takes minutes.
    old = _time_once([], _check_out(folder / "release"))
    margin = f"study.margin={_MARGIN}"
    rows = [_row(words, repeats, old) for words in ([margin], [margin, "sweep.workers=2"])]
    figures = [f"{old.runs}", f"{old.updates:,}", f"{old.bound:.3g}", f"{old.seconds:.3g}"]
    rows.append([f"release {_LAST_RELEASE}", *figures, "1", *[""] * 4])
    times = ["seconds", "× faster", "outside training", "before + between + after"]
    ideal = ["× faster with no pause", "outside training then"]
    table(["study-speed", "runs", "updates", "bound", *times, *ideal], rows)
