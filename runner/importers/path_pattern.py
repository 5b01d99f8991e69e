"""`compare --pattern`: taking a run's keys from its path or its name."""

import re

from runner.base.errors import ConfigError, show
from runner.base.files import display_path
from runner.importers.column_names import NAME, names_ending_in
from runner.importers.imported_runs import RunTable

_VALUES = {"lr": r"\d*\.?\d+(?:[eE][-+]?\d+)?", "seed": r"\d+"}


def add_pattern_keys(table: RunTable, pattern: str) -> None:
    regex, name_keys = _compile(pattern), names_ending_in(NAME, table.key_names())
    for run in table.runs:
        texts = [show(run.config.get(key)) for key in name_keys]
        if table.is_file:
            texts.append(str(run.path.with_name(run.path.name.rpartition(".")[0])))
        else:
            texts.insert(0, run.path.as_posix())
        if match := next(filter(None, map(regex.match, texts)), None):
            run.config.update(match.groupdict())
            table.pattern_keys = list(regex.groupindex)
    if not table.pattern_keys and not table.is_file:
        raise ConfigError(
            f"--pattern {pattern} fits none of {table.name}.",
            f"One is in {display_path(table.runs[0].path)}.",
        )


def _compile(pattern: str) -> re.Pattern[str]:
    """`{scheduler}_lr{lr}_s{seed}` matches whole names in a path. `*` is any text in a name."""
    pieces = re.split(r"\{([A-Za-z_]\w*)\}", pattern.strip("/"))
    keys = pieces[1::2]
    if not 0 < len(keys) == len(set(keys)) or len(keys) + pattern.count("*") > 8:
        raise ConfigError(
            f"--pattern {pattern} does not name 1 to 8 different keys.",
            "Write it like '{scheduler}_lr{lr}_s{seed}'.",
        )
    pieces[::2] = [re.escape(piece).replace(r"\*", "[^/]*?") for piece in pieces[::2]]
    pieces[1::2] = [f"(?P<{key}>{_VALUES.get(key, '[^/]+?')})" for key in keys]
    # The last place that fits, so that the folders above the runs are not taken for theirs.
    return re.compile(f"(?:.*/)?{''.join(pieces)}(?=/|$)")
