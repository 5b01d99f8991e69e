"""Searching folders for other trainers' logs."""

from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import yaml

from runner.base.errors import first_line
from runner.base.extras import MissingExtra
from runner.base.read_text import read_text
from runner.config.sections import LimitKeys
from runner.importers import formats
from runner.importers.run_log import RunLog
from runner.schema.yaml_limits import require_within_limits
from runner.store.run_folder import MANIFEST, STUDY_PLAN, has_our_config

_MAX_DEPTH = 8


class FoundLogs(NamedTuple):
    logs: list[RunLog]
    # The folders that could not be read, and why.
    damaged: dict[Path, str]


def is_log(path: Path) -> bool:
    """Whether the file is one run's log, rather than a table of runs."""
    return any(module.is_log(path) for module in _formats())


def find_logs(folders: Iterable[Path]) -> FoundLogs:
    """Our own runs, sweeps and studies are passed over, with all that is inside them."""
    logs: dict[str | Path, RunLog] = {}
    damaged, seen = {}, set()

    def search(folder: Path, depth: int) -> None:
        ours = has_our_config(folder) or any((folder / n).exists() for n in (MANIFEST, STUDY_PLAN))
        if ours or folder.resolve() in seen:
            return
        seen.add(folder.resolve())
        try:
            log = _read_folder(folder)
            children = log.subfolders if log else sorted(filter(Path.is_dir, folder.iterdir()))
        except MissingExtra:
            raise
        except Exception as error:
            # Each format has its own errors for a damaged file.
            damaged[folder] = f"cannot be read: {first_line(error)}"
            return
        if log and (earlier := logs.setdefault(log.run_id or folder, log)) is not log:
            earlier.extend(log)
        # Links last: wandb's `latest-run` points to one of its neighbours.
        for child in sorted(children, key=Path.is_symlink):
            if depth < _MAX_DEPTH and not child.name.startswith("."):
                search(child, depth + 1)

    for folder in folders:
        search(folder, 0)
    return FoundLogs(list(logs.values()), damaged)


def _formats() -> list[ModuleType]:
    return [import_module(f"{formats.__name__}.{name}") for name in formats.FORMATS]


def _read_folder(folder: Path) -> RunLog | None:
    log: RunLog | None = next(filter(None, (module.read(folder) for module in _formats())), None)
    if log:
        log.written = max(path.lstat().st_mtime for path in folder.iterdir())
        for name in ("config.yaml", "args.yaml", "hparams.yaml"):
            if (folder / name).is_file():
                log.add_config(_read_yaml(folder / name))
    return log


class _IgnoringTags(yaml.SafeLoader):
    """Reads a Python object as its plain values, and so runs no code."""

    def construct_undefined(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return node.value or node.tag.rpartition(":")[2]


_IgnoringTags.add_constructor(None, _IgnoringTags.construct_undefined)


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        require_within_limits(text := read_text(path), path, LimitKeys.config_values)
        values = yaml.load(text, _IgnoringTags)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"{path.name}, line {line}, is not valid YAML: {error.problem}") from None
    return values if isinstance(values, dict) else {}
