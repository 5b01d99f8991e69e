"""A log that is a CSV file with a row for each step or epoch."""

import csv
import io
from pathlib import Path
from typing import NamedTuple

from runner.base.text import read_text
from runner.importers.column_names import ENTRY, SEED, names_ending_in
from runner.importers.run_log import RunLog
from runner.tabular.read_table import warn_half_written


class CsvLog(NamedTuple):
    trainer: str
    file: str
    # The first of these that the file has gives each row's step.
    step_columns: tuple[str, ...]
    config_file: str

    def is_log(self, path: Path) -> bool:
        if path.name != self.file or not path.is_file():
            return False
        with path.open(errors="replace") as file:
            columns = file.readline(2**16).strip().split(",")
        # A table with a row for each run may have the same file name.
        one_run = {*self.step_columns} & {*columns} and not names_ending_in(
            f"{SEED}|{ENTRY}", columns
        )
        return bool(one_run) or path.with_name(self.config_file).is_file()

    def read(self, folder: Path) -> RunLog | None:
        if not self.is_log(path := folder / self.file):
            return None
        whole_lines, _, rest = read_text(path).rpartition("\n")
        if rest:
            warn_half_written(path)
        log = RunLog(folder, self.trainer)
        for row in csv.DictReader(io.StringIO(whole_lines)):
            column = next((name for name in self.step_columns if name in row), "")
            # timm repeats its header when it resumes.
            if row.get(column) not in (column, "", None):
                log.add_metrics(row, float(row[column]))
        return log
