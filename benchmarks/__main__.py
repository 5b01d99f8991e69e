import argparse
import os
import platform
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    external_overhead,
    fsdp_memory,
    scaling,
    speed,
    study_bound,
    study_keys,
    study_regret,
)
from benchmarks.measure import measure

# These train nothing.
_REPLAYS: dict[str, Callable[[], None]] = {
    **study_bound.CASES,
    **study_keys.CASES,
    "study-regret": study_regret.compare,
}


def main() -> None:
    usual = [*speed.CASES, *scaling.CASES, *external_overhead.CASES, "fsdp"]
    usual += list(_REPLAYS)
    known = [*usual, *speed.GPU_CASES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "cases", nargs="*", help=f"any of {', '.join(known)}; by default all but gpu-*"
    )
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(known):
        parser.error(f"{unknown.pop()} is not a case. The cases are: {', '.join(known)}.")
    packages = [f"{name} {version(name)}" for name in ("torch", "jax", "lightning", "transformers")]
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {', '.join(packages)}\n")
    for case in arguments.cases or usual:
        if case in _REPLAYS:
            _REPLAYS[case]()
            continue
        with tempfile.TemporaryDirectory() as name:
            # So that nobody is timed generating the data, or reading torch from a cold disk.
            measure("runner", ["preview"], Path(name))
            if case in speed.CASES | speed.GPU_CASES:
                speed.compare(case, arguments.repeats, Path(name))
            elif case == "fsdp":
                fsdp_memory.compare(Path(name))
            else:
                (scaling.CASES | external_overhead.CASES)[case](Path(name))


main()
