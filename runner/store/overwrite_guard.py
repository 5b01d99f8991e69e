"""Keeping a command from overwriting the user's own files."""

import hashlib
import json
import os
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Literal

from runner.base import console
from runner.base.errors import ConfigError
from runner.base.files import display_path, write_bytes, write_text, writing_to
from runner.store.records import read_record, write_record

Command = Literal["run", "sweep", "study", "compare", "preview", "find-lr"]

_COMPARISON = [f"comparison.{kind}" for kind in ("json", "csv", "tex", "png", "pdf", "svg")]
_REPORT = ("methods.md", "report.html", *_COMPARISON)
# All that each command may write at the top of its folder, but for wandb's and SLURM's logs.
FILES: dict[Command, tuple[str, ...]] = {
    "run": (
        "config.yaml",
        "summary.json",
        "metrics.jsonl",
        "model.pt",
        "encoding.json",
        "pretrained",
        "checkpoints",
        "curves.png",
    ),
    "sweep": ("sweep.json", "slurm.json", *_REPORT),
    "study": ("study_plan.json", "study.json", "runs.jsonl", "sweep.json", "slurm.json", *_REPORT),
    "compare": _REPORT,
    "preview": ("preview.png",),
    "find-lr": ("find_lr.json", "find_lr.png"),
}
# A folder is a command's if it has this JSON file, with a `format` and this field.
_SIGNATURES: dict[Command, tuple[str, str]] = {
    "sweep": ("sweep.json", "units"),
    "study": ("study_plan.json", "question"),
    "compare": ("comparison.json", "rankings"),
    "find-lr": ("find_lr.json", "suggestion"),
}
# The metadata of our pictures. It is all that tells a preview from someone else's file.
PNG_METADATA = {"Software": "runner"}
_DIGESTS = ".report_digests.json"


def require_safe_to_write(
    folder: Path, command: Command, ours: Iterable[str] = (), new_runs: Container[int] = ()
) -> None:
    """Refuse a folder in which the command would overwrite anything that we did not write.

    `ours` are files that the caller knows to be ours. `new_runs` are the numbers of the subfolders
    that it may begin.
    """
    keys = {"run": "hydra.run.dir=", "find-lr": "hydra.run.dir=", "compare": "--out "}
    fix = f"Use another folder ({keys.get(command, 'hydra.sweep.dir=')}NEW)"
    if os.path.lexists(folder) and not folder.is_dir():
        raise ConfigError(f"{display_path(folder)} is a file, not a folder.", f"{fix}.")
    found = [name for name in FILES[command] if os.path.lexists(folder / name)]
    known = {*ours, *_written_by_us(folder)} if found else set()
    foreign = [name for name in found if name not in known]
    with suppress(OSError):
        numbered = [path for path in sorted(folder.iterdir()) if path.name.isdecimal()]
        taken = [path for path in numbered if int(path.name) in new_runs]
        foreign += [path.name for path in taken if not path.is_dir() or any(path.iterdir())]
    if foreign:
        raise ConfigError(
            f"{display_path(folder)} holds {', '.join(foreign[:8])}, which this command would "
            "overwrite, and which runner does not recognize as its own.",
            f"{fix}, or move what is in the way.",
        )


def _written_by_us(folder: Path) -> set[str]:
    names: set[str] = set()
    for command, (name, field) in _SIGNATURES.items():
        with suppress(OSError, ValueError, TypeError, RecursionError):
            if {"format", field} <= set(json.loads((folder / name).read_bytes())):
                names.update(FILES[command])
    with suppress(OSError), (folder / "preview.png").open("rb") as file:
        if b"tEXtSoftware\0runner" in file.read(200):
            names.add("preview.png")
    return names


@dataclass
class _Digests:
    """Of each report file, as we last wrote it."""

    files: dict[str, str | None]


def write_report_files(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """A file that the user has edited since we wrote it is first renamed, as methods.edited.md."""
    try:
        digests = read_record(folder / _DIGESTS, _Digests).files
    except ConfigError:
        digests = {name: _digest(folder / name) for name in _REPORT}
    for name, content in files.items():
        path = folder / name
        if _digest(path) not in (None, digests.get(name)):
            names = (f"{path.stem}.edited{f'-{n}' if n > 1 else ''}{path.suffix}" for n in count(1))
            kept = next(folder / each for each in names if not os.path.lexists(folder / each))
            with writing_to(folder):
                path.rename(kept)
            console.say(f"{name} had been edited, and is kept as {display_path(kept)}.")
        if isinstance(content, str):
            write_text(path, content)
        else:
            write_bytes(path, content)
        digests[name] = _digest(path)
    write_record(folder / _DIGESTS, _Digests(digests))


def _digest(path: Path) -> str | None:
    with suppress(OSError):
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return None
