"""A CSV, Excel, Parquet or JSON file with a row for each run."""

import re
from pathlib import Path

from runner.base.errors import ConfigError
from runner.base.files import display_path
from runner.importers.column_names import PROGRESS, STATE, names_ending_in
from runner.importers.guess_columns import ImportOptions
from runner.importers.imported_runs import RunTable
from runner.importers.run_log import RunLog
from runner.tabular.parse_numbers import NumberFormat, looks_numeric
from runner.tabular.read_table import read_table

_UNFINISHED = ("running", "killed", "interrupted", "pending", "preempted", "pruned", "waiting")
_ENDINGS = {state: f"its state is {state}" for state in _UNFINISHED} | {"diverged": "diverged"}
_ENDINGS |= dict.fromkeys(("failed", "fail", "crashed", "error"), "failed")


def read_table_file(path: Path, options: ImportOptions) -> RunTable:
    frame = read_table(path)
    numbers, names = NumberFormat.detect(frame.to_numpy().flat, options.decimal), list(frame)
    # Not `config/epoch`, which is what a run was meant to reach, nor the column of the seeds.
    results = [n for n in names if not re.match(r"(config|params)[\W_]", n) and n != options.seed]
    progress = next((name for usual in PROGRESS for name in names_ending_in(usual, results)), "")
    state = next(iter(names_ending_in(STATE, names)), "")
    runs = []
    for line, row in frame.to_dict("index").items():
        names_in_cells = row.keys() & map(str, row.values())
        if len(names_in_cells) > 1 and not any(map(looks_numeric, row.values())):
            raise ConfigError(
                f"{display_path(path)}, line {line:,}, is a second header, with other columns.",
                "Give the two tables as two files.",
            )
        step = numbers.parse(row.get(progress))
        steps = {} if step is None else dict.fromkeys(row, step)
        ending = _ENDINGS.get(str(row.get(state)).strip().casefold())
        runs.append(RunLog(Path(f"{path}:{line}"), "table", row, row, steps, ending))
    return RunTable(display_path(path), runs, numbers, is_file=True)
