"""The same runs and sweeps through runner and its peers."""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean, median

from benchmarks.measure import RESULT, measure, table

_PEERS = {"by hand": "by_hand", "Lightning": "with_lightning", "Trainer": "with_trainer"}
_OUR_KEYS = {"steps": "trainer.max_steps", "lr": "optimizer.lr", "text": "data.path"}
_GRID = "scheduler=one_cycle,cosine,wsd,constant lr=0.003,0.01,0.03 seed=0,1 steps=1440"
_ONE = "scheduler=cosine seed=0"

CASES = {
    "sweep-mlp": f"model=mlp {_GRID}",
    "sweep-cnn": f"model=cnn {_GRID}",
    "run-mlp": f"model=mlp {_ONE} lr=0.01 steps=3600",
    "run-gpt": f"model=gpt {_ONE} lr=0.005 steps=100 text=prose.txt",
}


@dataclass(frozen=True)
class Timing:
    command: float
    loops: float
    accuracy: float


def time_once(program: str, words: list[str], sweep: bool) -> Timing:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Python's own reference manual: prose that every installation has.
        (folder / "prose.txt").write_text("".join(topics.values()), "utf-8")
        flags = ["-m"] * (sweep and program != "by hand")
        if program == "runner":
            pairs = [word.split("=") for word in words]
            words = [f"{_OUR_KEYS.get(key, key)}={value}" for key, value in pairs]
            done = measure("runner", flags + words + ["data=text"] * ("model=gpt" in words), folder)
            runs = [json.loads(path.read_text()) for path in folder.rglob("summary.json")]
            results = [
                (run["metrics"]["test/acc"], run["examples_seen"] / run["examples_per_second"])
                for run in runs
            ]
        else:
            done = measure(f"benchmarks.{_PEERS[program]}", flags + words, folder)
            lines = (line.partition(RESULT)[2] for line in done.output.splitlines())
            results = [json.loads(line) for line in lines if line]
    return Timing(done.seconds, sum(r[1] for r in results), mean(r[0] for r in results))


def compare(case: str, repeats: int) -> None:
    words, sweep = CASES[case].split(), case.startswith("sweep")
    programs = ["runner", "by hand", "Lightning", *["Trainer"] * ("model=gpt" in words)]
    timings: dict[str, list[Timing]] = {program: [] for program in programs}
    for repeat in range(repeats):
        for program in programs:
            # Lightning's sweeps take minutes.
            if not (repeat and sweep and program == "Lightning"):
                timings[program].append(time_once(program, words, sweep))
                print(f"{case}, {program}: {timings[program][-1]}", file=sys.stderr)
    steps = int(dict(word.split("=") for word in words)["steps"])
    judged = {
        program: [t.command if sweep else t.loops / steps * 1000 for t in found]
        for program, found in timings.items()
    }
    rows = [
        [
            program,
            f"{median(values):.{0 if sweep else 2}f} ({min(values):.3g}–{max(values):.3g})",
            f"{median(values) / median(judged['runner']):.2f}",
            *[f"{median(t.command for t in timings[program]):.1f}"] * (not sweep),
            f"{mean(t.accuracy for t in timings[program]):.1%}",
        ]
        for program, values in judged.items()
    ]
    times = ["seconds", "× runner"] if sweep else ["ms an update", "× runner", "command, s"]
    table([case, *times, "test accuracy"], rows)
