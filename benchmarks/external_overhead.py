"""The time that a study adds to a user's script, and that `compare` takes on a large table."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.measure import measure, table

_SCRIPT = """import math, random, sys
lr = float(sys.argv[1])
print("val/loss", 1 + (math.log10(lr) + 2) ** 2 + random.Random(str(sys.argv)).gauss(0, 0.02))
"""


def command(folder: Path) -> None:
    """A script that does next to nothing, under a study and in a bare loop."""
    (script := folder / "script.py").write_text(_SCRIPT)
    program = [sys.executable, "-S", str(script)]
    keys = ["scheduler=a,b,c,d", "study.margin=0.001", "study.report=false", "hydra.sweep.dir=s"]
    study = measure(
        "runner", ["study", *keys, "--", *program, "{lr}", "{scheduler}", "{seed}"], folder
    )
    points = json.loads((folder / "s/study.json").read_text())["points"]
    start = time.perf_counter()
    for point in points:
        words = [str(point[key]) for key in ("lr", "label", "seed")]
        subprocess.run([*program, *words], check=True, capture_output=True)
    bare, runs = time.perf_counter() - start, len(points)
    added = f"{1000 * (study.seconds - bare) / runs:.0f}"
    row = [f"{runs} runs", f"{study.seconds:.1f}", f"{bare:.1f}", added]
    table(["command", "study, s", "bare loop, s", "added to a run, ms"], [row])


def big_table(folder: Path) -> None:
    """As wandb exports it: 10 schedules × 20 rates × 50 seeds."""
    generator, lines = np.random.default_rng(0), ["Name,State,ID,scheduler,lr,seed,val/loss"]
    for number, (entry, rung, seed) in enumerate(np.ndindex(10, 20, 50)):
        loss = 1 + entry / 50 + (rung - 9) ** 2 / 100 + generator.normal(0, 0.02)
        keys = f"s{entry},{10 ** (rung / 4 - 5):.3g},{seed}"
        lines.append(f"run-{number},finished,x{number},{keys},{loss}")
    (folder / "runs.csv").write_text("\n".join(lines) + "\n")
    done = measure("runner", ["compare", "runs.csv", "--out", "out"], folder, memory=True)
    (ranking,) = json.loads((folder / "out/comparison.json").read_text())["rankings"]
    assert [entry["n"] for entry in ranking["entries"]] == [50] * 10
    row = ["10,000 runs", f"{done.seconds:.1f}", f"{done.megabytes:.0f}"]
    table(["compare a table", "seconds", "MB"], [row])


CASES = {"command": command, "table": big_table}
