"""The default study on the clock, beside that of the last release."""

import compileall
import io
import json
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.measure import ROOT, measure, table

_LAST_RELEASE = "72a2167"
# The bound that its default study reached.
_MARGIN = 0.132


class _Timing(NamedTuple):
    seconds: float
    # Those in which some run was in its training loop.
    training: float
    runs: int
    updates: int
    bound: float


def _time_once(words: list[str], environment: Mapping[str, str]) -> _Timing:
    with tempfile.TemporaryDirectory() as name:
        words = ["study", *words, "hydra.sweep.dir=study"]
        done = measure("runner", words, Path(name), environment=environment)
        folder = Path(name, "study")
        steps = [json.loads(path.read_text())["steps"] for path in folder.glob("*/summary.json")]
        bound = json.loads((folder / "study.json").read_text())["bound"]
        training = 0.0 if environment else _covered(list(_loops(folder)))
    print(timing := _Timing(done.seconds, training, len(steps), sum(steps), bound), file=sys.stderr)
    return timing


def _loops(folder: Path) -> Iterator[tuple[float, float]]:
    """When each stack or lone run began and left its loop. One that wholly diverged has none."""
    manifest = json.loads((folder / "sweep.json").read_text())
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


def _covered(intervals: list[tuple[float, float]]) -> float:
    total = reached = 0.0
    for start, end in sorted(intervals):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _check_out(folder: Path) -> dict[str, str]:
    """Returns the environment in which `runner` is the last release."""
    archive = subprocess.run(["git", "archive", _LAST_RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"study-speed needs a clone that has the commit {_LAST_RELEASE}.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    compileall.compile_dir(folder / "runner", quiet=1)
    return {"PYTHONPATH": str(folder)}


def compare(repeats: int, folder: Path) -> None:
    # Once, since it takes minutes.
    old = _time_once([], _check_out(folder / "release"))
    new = [_time_once([f"study.margin={_MARGIN}"], {}) for _ in range(repeats)]
    seconds = [timing.seconds for timing in new]
    ours = [
        f"{median(seconds):.3g} ({min(seconds):.3g}–{max(seconds):.3g})",
        f"{old.seconds / median(seconds):.2f}",
        f"{median(1 - timing.training / timing.seconds for timing in new):.0%}",
    ]
    rows = [
        [name, f"{timing.runs}", f"{timing.updates:,}", f"{timing.bound:.3g}", *times]
        for name, timing, times in [
            (f"`study.margin={_MARGIN}`", new[0], ours),
            (f"release {_LAST_RELEASE}", old, [f"{old.seconds:.3g}", "1", ""]),
        ]
    ]
    times = ["seconds", "× faster", "outside training"]
    table(["study-speed", "runs", "updates", "bound", *times], rows)
