"""The tables and logs in the paths that `compare` is given."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from runner.base.errors import ConfigError, show
from runner.base.files import display_path
from runner.importers import column_names
from runner.importers.column_names import spelt_like
from runner.importers.columns import Hints, Ledger, pattern_of
from runner.importers.log_folders import Logs, is_log
from runner.store.results import Excluded, Found
from runner.tabular.parse_numbers import NumberFormat
from runner.tabular.read_table import read_table

_ENDINGS = dict.fromkeys(("failed", "fail", "crashed", "error"), "failed") | {
    "diverged": "diverged"
}
_ENDINGS |= {
    word: f"its state is {word}"
    for word in ("running", "killed", "interrupted", "pending", "preempted", "pruned", "waiting")
}


def gather(found: Found, hints: Hints) -> Iterator[Ledger]:
    """Also mends `found.excluded`, which lists them as holding no run of ours."""
    logs = Logs()
    for path in found.sources:
        if path.is_dir() or (path.is_file() and is_log(path)):
            logs.search(path if path.is_dir() else path.parent)
        elif path.is_file():
            _forget(found, [path])
            yield _with_pattern(_table(path, hints), hints)
    _forget(found, [*(trail.path for trail in logs.trails), *logs.damaged])
    found.excluded += [Excluded(folder, "skipped", why) for folder, why in logs.damaged.items()]
    for kind in dict.fromkeys(trail.kind for trail in logs.trails):
        own = [trail for trail in logs.trails if trail.kind == kind]
        ledger = Ledger(
            f"the {kind} logs",
            places=[trail.path for trail in own],
            keys=[trail.config for trail in own],
            results=[trail.metrics for trail in own],
            steps=[trail.steps for trail in own],
            endings=[trail.ending for trail in own],
        )
        yield _with_pattern(ledger, hints)


def _forget(found: Found, places: Sequence[Path]) -> None:
    own, above = set(places), {parent for place in places for parent in place.parents}

    def is_read(folder: Path) -> bool:
        return folder in above or not own.isdisjoint([folder, *folder.parents])

    found.excluded = [r for r in found.excluded if r.status != "skipped" or not is_read(r.folder)]


def _table(path: Path, hints: Hints) -> Ledger:
    numbered = read_table(path).to_dict("index")
    rows = list(numbered.values())
    notation = NumberFormat.detect((cell for row in rows for cell in row.values()), hints.decimal)
    names = list(dict.fromkeys(name for row in rows for name in row))
    counter = next((n for usual in column_names.PROGRESS for n in spelt_like(usual, names)), "")
    state = next(iter(spelt_like(column_names.STATE, names)), "")
    steps: list[Mapping[str, float]] = []
    for row in rows:
        step = notation.parse(row.get(counter))
        steps.append({} if step is None else dict.fromkeys(row, step))
    endings = [_ENDINGS.get(str(row.get(state)).strip().casefold()) for row in rows]
    places = [Path(f"{path}:{line}") for line in numbered]
    return Ledger(display_path(path), places, rows, rows, steps, endings, notation)


def _with_pattern(ledger: Ledger, hints: Hints) -> Ledger:
    """A run's name serves as well as its path."""
    if hints.pattern:
        pattern, named = pattern_of(hints.pattern), spelt_like(column_names.NAME, ledger.key_names)
        for place, keys in zip(ledger.places, ledger.keys, strict=True):
            texts = [place.as_posix(), *(show(keys.get(name)) for name in named)]
            if ledger.keys is ledger.results:
                texts = [*texts[1:], str(place.with_name(place.name.rpartition(".")[0]))]
            if match := next(filter(None, map(pattern.match, texts)), None):
                keys.update(match.groupdict())
                ledger.preferred = list(pattern.groupindex)
        if not ledger.preferred and ledger.keys is not ledger.results:
            raise ConfigError(
                f"--pattern {hints.pattern} fits none of {ledger.name}.",
                f"One is in {display_path(ledger.places[0])}.",
            )
    return ledger
