"""The same runs and sweeps through runner and its peers."""

import json
import os
import sys
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean, median

import numpy as np

from benchmarks.measure import RESULT, measure, table
from benchmarks.workload import Workload

_OUR_KEYS = {"steps": "trainer.max_steps", "lr": "optimizer.lr", "text": "data.path"}
_GRID = "scheduler=one_cycle,cosine,wsd,constant lr=0.003,0.01,0.03 seed=0,1 steps=1440"
_TWELVE = "scheduler=cosine,linear lr=0.001,0.002,0.004 seed=0,1"
_ONE = "scheduler=cosine seed=0"
_GPT = "model=gpt text=prose.txt"
_RESNET = "model=resnet data=arrays data.path=images.npz"
_LARGE = "model.channels=64 model.blocks=2 trainer.batch_size=128"

# A program is a module and its own words. The first of a case is the baseline.
_BARE = "runner -m logger=none sweep.report=false"
_SWEEPS = {
    "runner, bare": _BARE,
    "JAX": "benchmarks.with_jax",
    "runner": "runner -m",
    "by hand": "benchmarks.with_plain_torch",
    "Lightning": "benchmarks.with_lightning -m",
}
_COMPILED = {"compiled": f"{_BARE} sweep.compile=true"}
_RUNS = {
    "runner": "runner",
    "by hand": "benchmarks.with_plain_torch",
    "Lightning": "benchmarks.with_lightning",
}
_PACKINGS = {"as planned": _BARE, "one at a time": f"{_BARE} sweep.stack=false sweep.workers=1"}
_RECIPES = {"plain": _BARE, "no_decay and EMA": f"{_BARE} +param_groups=no_decay trainer.ema=0.99"}
_RATES = ",".join(f"{0.003 + 0.001 * n:.3f}" for n in range(24))
_SEEDS = {"24 rates": f"{_BARE} lr={_RATES}", "24 seeds": f"{_BARE} lr=0.01 seed=range(24)"}

CASES = {
    "sweep-mlp": (f"model=mlp {_GRID}", _SWEEPS),
    "sweep-cnn": (f"model=cnn {_GRID}", _SWEEPS | _COMPILED),
    "sweep-recipe": (f"model=cnn {_GRID}", _RECIPES),
    "seeds": ("model=mlp steps=1440", _SEEDS),
    "stack-images": (
        f"model=cnn model.channels=8 data=fashion_mnist {_TWELVE} steps=200",
        _PACKINGS,
    ),
    "stack-gpt": (f"{_GPT} {_TWELVE} steps=50", _PACKINGS),
    "run-mlp": (f"model=mlp {_ONE} lr=0.01 steps=3600", _RUNS),
    "run-gpt": (
        f"{_GPT} {_ONE} lr=0.005 steps=100",
        _RUNS | {"Trainer": "benchmarks.with_trainer"},
    ),
    "run-ddp": (
        f"{_GPT} {_ONE} lr=0.005 steps=200",
        {"runner": "runner trainer.batch_size=16", "by hand": "benchmarks.with_ddp"},
    ),
}
# Only when asked for by name.
GPU_CASES = {
    "gpu-cnn": (f"model=cnn {_GRID} trainer.device=cuda", _PACKINGS),
    "gpu-gpt": (f"{_GPT} {_TWELVE} steps=300 trainer.device=cuda", _PACKINGS),
    "gpu-resnet": (f"{_RESNET} {_TWELVE} steps=300 trainer.device=cuda", _PACKINGS),
    "gpu-large": (
        f"{_RESNET} {_LARGE} {_TWELVE} steps=100 trainer.device=cuda",
        {"as planned": _BARE, "stacked": f"{_BARE} sweep.stack=true"},
    ),
}


@dataclass(frozen=True)
class Timing:
    command: float
    loops: float
    accuracy: float
    runs: int


def _write_images(path: Path) -> None:
    """Of CIFAR's shape. Each class is a faint pattern under noise."""
    random = np.random.default_rng(0)
    patterns, classes = random.normal(0, 0.15, (10, 3, 32, 32)), np.arange(6000) % 10
    np.savez(path, x=random.normal(patterns[classes]).astype(np.float32), y=classes)


def time_once(program: str, work: str, environment: Mapping[str, str], processes: int) -> Timing:
    module, *words = program.split()
    words += work.split()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Python's own reference manual: prose that every installation has.
        (folder / "prose.txt").write_text("".join(topics.values()), "utf-8")
        if _RESNET in work:
            _write_images(folder / "images.npz")
        if module == "benchmarks.with_jax":
            # Holding out other examples would shift its mean accuracy.
            parts = Workload("mlp", 0).parts
            np.savez(folder / "split.npz", train=parts["train"].rows, val=parts["val"].rows)
        if module == "runner":
            if _GPT in work:
                words.append("data=text")
            pairs = [word.partition("=") for word in words]
            words = [_OUR_KEYS.get(key, key) + sign + value for key, sign, value in pairs]
        done = measure(module, words, folder, environment=environment, processes=processes)
        lines = (line.partition(RESULT)[2] for line in done.output.splitlines())
        results = [json.loads(line) for line in lines if line]
        for path in folder.rglob("summary.json") if module == "runner" else ():
            run = json.loads(path.read_text())
            seconds = run["examples_seen"] / run["examples_per_second"]
            results.append((run["metrics"].get("test/acc") or 0, seconds))
    accuracies, loops = zip(*results, strict=True)
    return Timing(done.seconds, sum(loops), mean(accuracies), len(results))


def compare(case: str, repeats: int, folder: Path, without: Collection[str]) -> None:
    work, programs = (CASES | GPU_CASES)[case]
    programs = {name: program for name, program in programs.items() if name not in without}
    # An empty cache, so that the first repeat is a cold one.
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "compiled")}
    if case in GPU_CASES:
        environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    single_run, timings = case.startswith("run"), {name: list[Timing]() for name in programs}
    for repeat in range(repeats):
        for name, program in programs.items():
            # These take minutes.
            if single_run or not repeat or name not in ("Lightning", "by hand"):
                processes = 2 if case == "run-ddp" else 1
                timings[name].append(time_once(program, work, environment, processes))
                print(f"{case}, {name}: {timings[name][-1]}", file=sys.stderr)
    steps = int(dict(word.split("=") for word in work.split())["steps"])
    times_of = {
        name: [t.loops / steps * 1000 if single_run else t.command for t in found]
        for name, found in timings.items()
    }
    each = {name: median(times_of[name]) / timings[name][0].runs for name in programs}
    rows = [
        [
            name,
            str(timings[name][0].runs),
            f"{median(values):.3g} ({min(values):.3g}–{max(values):.3g})",
            f"{median(t.command for t in timings[name]) if single_run else values[0]:.3g}",
            f"{each[name] / next(iter(each.values())):.2f}",
            # The made-up images have no test split.
            "" if _RESNET in work else f"{mean(t.accuracy for t in timings[name]):.1%}",
        ]
        for name, values in times_of.items()
    ]
    times = ["ms an update", "command, s"] if single_run else ["seconds", "first"]
    table([case, "runs", *times, "× a run", "test accuracy"], rows)
