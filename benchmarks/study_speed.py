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
        if not environment:
            manifest = json.loads((folder / "sweep.json").read_text())
            outside = _outside(sorted(_loops(folder, manifest)), began, done.seconds)
    timing = _Timing(done.seconds, outside, len(steps), sum(steps), bound)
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


def _row(name: str, timings: list[_Timing], release: float) -> list[str]:
    """Medians. `release` is the last release's seconds."""
    seconds = [timing.seconds for timing in timings]
    cells = [
        name,
        f"{median(timing.runs for timing in timings):.0f}",
        f"{median(timing.updates for timing in timings):,.0f}",
        f"{median(timing.bound for timing in timings):.3g}",
        f"{median(seconds):.3g} ({min(seconds):.3g}–{max(seconds):.3g})",
        f"{release / median(seconds):.2f}",
    ]
    if not timings[0].outside:
        return cells + [""] * 2
    parts = zip(*(timing.outside for timing in timings), strict=True)
    return [
        *cells,
        f"{median(sum(timing.outside) / timing.seconds for timing in timings):.0%}",
        " + ".join(f"{median(part):.1f}" for part in parts),
    ]


def compare(repeats: int, folder: Path) -> None:
    release, margin = _check_out(folder / "release"), f"study.margin={_MARGIN}"
    old, default, alone, other_seeds = ([] for _ in range(4))
    for repeat in range(repeats):
        old.append(_time_once([], release))
        default.append(_time_once([margin], {}))
        alone.append(_time_once([margin, "sweep.workers=1"], {}))
        # How many runs a decision takes is partly luck.
        for seed in range(3 * repeat + 1, 3 * repeat + 4):
            other_seeds.append(_time_once([margin, f"seed={1000 * seed}"], {}))
    found = {
        f"`{margin}`": default,
        f"from {len(other_seeds)} other first seeds": other_seeds,
        "with `sweep.workers=1`": alone,
        f"release {_LAST_RELEASE}": old,
    }
    seconds = median(timing.seconds for timing in old)
    times = ["seconds", "× faster", "outside training", "before + between + after"]
    rows = [_row(name, timings, seconds) for name, timings in found.items()]
    table(["study-speed", "runs", "updates", "bound", *times], rows)
