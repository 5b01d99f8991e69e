"""A study on several workers: how busy they are, at what cost and risk. And a long one's memory."""

import json
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

import numpy as np
from threadpoolctl import threadpool_limits

from runner.analysis.study_model.answer import conclude

from benchmarks.measure import measure, table
from benchmarks.problems import PROBLEMS
from benchmarks.replay import ask, mark, replays
from benchmarks.simulated_workers import CLOCKS, run_on_workers
from benchmarks.truths import TABLES, Table, Truth

_WORKERS = 8
# Each with its name, and how many studies are run at it.
_MARGINS = (("auto", "auto", 18), ("1 sd", "0.02", 6))
_REPLAYED = ("cnn", "a cliff to NaN", "just over the margin", "a collapse on one seed in ten")

# Four entries that tie, each at another rate. It notes when it worked.
_SLEEPER = """import math, random, sys, time
began, (lr, entry, steps, seed, seconds) = time.time(), map(float, sys.argv[1:6])
luck, share = random.Random(str([lr, entry, steps, seed])), steps / 1600
time.sleep(seconds * share * luck.uniform(0.5, 1.5))
off = math.log10(lr) + 2 + entry / 3
print("val/loss", min(2.3, 1 + 0.3 * off**2 + 0.1 / share**0.5) + luck.gauss(0, 0.02))
print(began, time.time(), file=open(sys.argv[6] + "/times", "w"))
"""


def sleeping(folder: Path, seconds: float = 8) -> None:
    """`seconds` is the mean time of a full run."""
    (folder / "sleeper.py").write_text(_SLEEPER)

    def study(margin: str, seed: int, workers: int) -> tuple[float, float, float]:
        """Its cost, and how busy the workers were until the last run's end, and its start."""
        out = folder / f"study_{margin}_{seed}_{workers}"
        keys = f"entry=0,1,2,3 study.length=1600 study.margin={margin} seed={1000 * seed}"
        keys += f" sweep.workers={workers} study.report=false hydra.sweep.dir={out.name}"
        # One worker's runs do not depend on how long they take.
        own = f"{{lr}} {{entry}} {{length}} {{seed}} {seconds * (workers > 1)} {{dir}}"
        command = [sys.executable, "-S", "sleeper.py", *own.split()]
        measure("runner", ["study", *keys.split(), "--", *command], folder)
        times = np.array([np.loadtxt(path) for path in out.glob("*/times")])
        cost = json.loads((out / "study.json").read_text())["cost"]
        spans = times, np.minimum(times, times[:, 0].max())
        whole, before_last = (np.diff(each).sum() / (workers * np.ptp(each)) for each in spans)
        return cost, whole, before_last

    rows = []
    for name, margin, seeds in _MARGINS:
        alone = fmean(study(margin, seed, 1)[0] for seed in range(seeds))
        cost, *busy = np.mean([study(margin, seed, _WORKERS) for seed in range(seeds)], axis=0)
        costs = [f"{alone:.1f}", f"{cost:.1f} ({cost / alone:.2f}×)"]
        rows.append([name, f"{seeds}", *costs, *(f"{share:.0%}" for share in busy)])
    shares = ["workers busy", "until the last run starts"]
    table(["margin", "studies", "cost on 1 worker", f"on {_WORKERS}", *shares], rows)


def replayed(studies: int = 50) -> None:
    with ProcessPoolExecutor(initializer=threadpool_limits, initargs=(1,)) as pool:
        futures = [pool.submit(_rows, name, studies) for name in _REPLAYED]
        rows = [row for future in futures for row in future.result()]
    table(["problem", "times", "cost", "workers busy", "decided", "past the bound"], rows)


def _rows(name: str, studies: int) -> list[list[str]]:
    truth: Truth = PROBLEMS.get(name) or Table(TABLES / f"{name}.csv")
    found = {"one worker": (replays(truth, studies), 1.0)}
    for times, clock in CLOCKS.items():
        marks, shares = [], []
        for replay, start in enumerate(np.geomspace(0.0003, 0.3, studies)):
            fit, busy = run_on_workers(truth, ask(truth, float(start)), _WORKERS, clock, replay)
            marks.append(mark(truth, conclude(fit), fit.log))
            shares.append(busy)
        found[times] = marks, fmean(shares)
    return [
        [
            name,
            times,
            f"{fmean(m.cost for m in marks):.1f}",
            f"{busy:.0%}",
            f"{fmean(m.answer.decided for m in marks):.0%}",
            f"{sum(m.past_bound for m in marks)} of {studies}",
        ]
        for times, (marks, busy) in found.items()
    ]


def memory(folder: Path, sizes: Sequence[int] = (100, 1000)) -> None:
    """Every run is full length, and the margin is out of reach, so the budget is the runs."""
    (folder / "sleeper.py").write_text(_SLEEPER)
    script = (
        f"entry=0,1,2,3 -- {sys.executable} -S sleeper.py {{lr}} {{entry}} 1600 {{seed}} 0 {{dir}}"
    )
    trainers = {
        "our trainer": "model=mlp trainer.max_steps=20 study.min_length=1",
        "a script": script,
    }
    rows = []
    for number, (name, words) in enumerate(trainers.items()):
        found = []
        for runs in sizes:
            out = folder / f"study_{number}_{runs}"
            keys = f"study.max_runs={runs} study.margin=1e-9 hydra.sweep.dir={out.name}"
            done = measure("runner", ["study", *keys.split(), *words.split()], folder, memory=True)
            found.append((json.loads((out / "study.json").read_text())["runs"], done))
        least = found[0][1].megabytes
        rows += [
            [
                name,
                f"{runs:,}",
                f"{x.seconds:.0f}",
                f"{x.megabytes:.0f} ({x.megabytes / least:.2f}×)",
            ]
            for runs, x in found
        ]
    table(["a study of", "runs", "seconds", "MB"], rows)


CASES: dict[str, Callable[[Path], None]] = {"study-workers": sleeping, "study-memory": memory}
