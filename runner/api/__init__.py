"""What the commands do. These are the library's functions, which import little until called."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.analysis.study_result import StudyResult
from runner.report.comparison_result import Comparison
from runner.store.summary import RunResult, read_run_result


def run(*overrides: str) -> RunResult:
    """Train as `python -m runner *overrides` does.

    Returns what summary.json holds, and the run's `folder`. Bad config raises a ValueError.
    """
    from runner.api.launch import launch_run
    from runner.api.preserve_global_state import preserve_global_state
    from runner.base.errors import ConfigError
    from runner.hydra_app.command_line import CommandLine

    request = CommandLine(list(overrides))
    if request.sweeps:
        raise ConfigError("runner.run trains one run.", "Sweep with runner.run_sweep.")
    with preserve_global_state():
        launch_run(request)
    return read_run_result(Path(request.config.hydra.runtime.output_dir))


def run_sweep(*overrides: str) -> Comparison:
    """Sweep as `python -m runner -m *overrides` does. Returns what comparison.json holds."""
    from runner.api.launch import launch_sweep
    from runner.api.preserve_global_state import preserve_global_state
    from runner.hydra_app.command_line import CommandLine

    request = CommandLine(list(overrides))
    with preserve_global_state():
        launch_sweep(request)
    return _read(request.folder("hydra.sweep.dir") / "comparison.json")


def run_study(*overrides: str, train: Callable[[dict[str, Any]], Any] | None = None) -> StudyResult:
    """Study as `python -m runner study *overrides` does. Returns what study.json holds.

    With `train`, each run is a call of it, with a dict of `lr`, `seed`, `dir` and the given keys.
    It returns a number, or a dict of metrics.
    """
    from runner.api.study import study_call

    return study_call(overrides, train)


def compare(
    *paths: str | Path,
    metric: str | None = None,
    mode: str | None = None,
    entry: str | None = None,
    lr: str | None = None,
    seed: str | None = None,
    pattern: str | None = None,
    decimal: str | None = None,
    forecast: dict[str, float] | None = None,
) -> Comparison:
    """Compare as `python -m runner compare *paths` does. Returns what comparison.json holds.

    The other arguments are its flags, `mode` is compare.mode and `forecast` compare.forecast.
    """
    from runner.api.compare_runs import compare_folders
    from runner.base.errors import show
    from runner.importers.guess_columns import ImportOptions

    hints = ImportOptions(metric, entry, lr, seed, pattern, decimal)
    flags = [f"--{flag}={value}" for flag, value in vars(hints).items() if value]
    given = {key: value for key, value in (("mode", mode), ("forecast", forecast)) if value}
    flags += [f"compare.{key}={show(value)}" for key, value in given.items()]
    folder = compare_folders(paths, given, None, [*map(str, paths), *flags], hints)
    return _read(folder / "comparison.json")


def _read(path: Path) -> Comparison:
    return json.loads(path.read_bytes())  # type: ignore[no-any-return]
