import argparse
import compileall
import os
import platform
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    external_overhead,
    forecast_tables,
    forecasts,
    fsdp_memory,
    hashing,
    scaling,
    shared_cores,
    speed,
    study_bound,
    study_keys,
    study_regret,
    study_speed,
    study_workers,
)
from benchmarks.measure import ROOT, measure

# These train nothing.
_REPLAYS: dict[str, Callable[[], None]] = {
    **study_bound.CASES,
    **study_keys.CASES,
    "study-regret": study_regret.compare,
    "study-overlap": study_workers.replayed,
    "forecast": forecasts.count_misses,
    "forecast-tables": forecast_tables.compare,
    "hashing": hashing.compare,
}


def main() -> None:
    usual = ["study-speed", *speed.CASES, "shared-cores"]
    usual += [*scaling.CASES, *external_overhead.CASES, *study_workers.CASES, "fsdp"]
    usual += list(_REPLAYS)
    known = [*usual, *speed.GPU_CASES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "cases", nargs="*", help=f"any of {', '.join(known)}; by default all but gpu-*"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--without", nargs="+", default=[], metavar="PROGRAM", help="such as Lightning or 'by hand'"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(known):
        parser.error(f"{unknown.pop()} is not a case. The cases are: {', '.join(known)}.")
    packages = [f"{name} {version(name)}" for name in ("torch", "jax", "lightning", "transformers")]
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {', '.join(packages)}\n")
    # As pip does for the other programs' packages.
    compileall.compile_dir(ROOT / "runner", quiet=1)
    for case in arguments.cases or usual:
        if case in _REPLAYS:
            _REPLAYS[case]()
            continue
        with tempfile.TemporaryDirectory() as name:
            # So that nobody is timed generating the data, or reading torch from a cold disk.
            measure("runner", ["preview"], Path(name))
            if case in speed.CASES | speed.GPU_CASES:
                speed.compare(case, arguments.repeats, Path(name), arguments.without)
            elif case == "study-speed":
                study_speed.compare(arguments.repeats, Path(name))
            elif case == "shared-cores":
                shared_cores.compare(Path(name))
            elif case == "fsdp":
                fsdp_memory.compare(Path(name))
            else:
                (scaling.CASES | external_overhead.CASES | study_workers.CASES)[case](Path(name))


main()
