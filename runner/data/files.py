"""Finding the files of a data set, and checking that they fit in memory."""

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs
import psutil

from runner.base import console
from runner.base.errors import ConfigError, suggest

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx")


def cache_folder() -> Path:
    return platformdirs.user_cache_path("runner")


def existing_path(given: str) -> Path:
    path = Path(given).expanduser().absolute()
    if not path.exists():
        raise ConfigError(f"data.path={given} does not exist.", f"It was looked for at {path}.")
    return path


def unknown_column(key: str, name: str, known: Sequence[str], where: str) -> ConfigError:
    return ConfigError(
        f"data.{key} names {name}, which is not a column of {where}.",
        f"{suggest(name, known)}It has: {first_few(known, 40)}",
    )


def first_few(values: Sequence[object], count: int) -> str:
    """`a, b, c, ...`"""
    return ", ".join(map(str, values[:count])) + (", ..." if len(values) > count else "")


def split_named(name: str) -> str | None:
    return _SPLITS.get(name.lower())


def splits_by_name(paths: Sequence[Path]) -> dict[Path, str | None]:
    """The split that each is named for: `train.txt`, or `wiki.train.raw` beside `wiki.test.raw`."""
    words = {path: re.split(r"[\W_]+", path.name) for path in paths}
    loose = {path: next(filter(None, map(split_named, words[path])), None) for path in paths}
    named = [split for split in loose.values() if split]
    # A word inside a name counts only if most files have one: a book's title may hold `test`.
    if "train" in named and len(set(named)) > 1 and 2 * len(named) >= len(paths):
        return loose
    return {path: split_named(path.name.partition(".")[0]) for path in paths}


def visible_children(folder: Path) -> list[Path]:
    """Without hidden and system files, in an order that is the same on every operating system."""
    try:
        paths = list(folder.iterdir())
    except OSError as error:
        raise ConfigError(f"{folder} cannot be read: {error.strerror}.") from None
    paths = [p for p in paths if p.name[0] != "." and p.name.lower() not in _SYSTEM_FILES]
    paths = [path for path in paths if not _links_to_ancestor(path)]
    return sorted(paths, key=lambda path: (normalized_name(path).casefold(), path.name))


def _links_to_ancestor(path: Path) -> bool:
    if not (path.is_symlink() and path.is_dir()):
        return False
    return any(above.resolve().is_relative_to(path.resolve()) for above in path.parents)


def normalized_name(path: Path) -> str:
    # macOS spells an accent as a letter and a mark.
    return unicodedata.normalize("NFC", path.name)


def files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [file for child in visible_children(path) for file in files_under(child)]


def without_duplicates(files: Sequence[Path]) -> list[Path]:
    """Without links to files already listed, which would put one example in two splits."""
    first: dict[object, Path] = {}
    real = cache(os.path.realpath)

    def is_first(file: Path) -> bool:
        place = real(file) if file.is_symlink() else f"{real(file.parent)}{os.sep}{file.name}"
        return first.setdefault(place, file) == file

    return filter_files(files, is_first, "links to files already read")


def filter_files(paths: Sequence[Path], keep: Callable[[Path], object], why: str) -> list[Path]:
    """Warns of the others, which are left out for the reason `why`."""
    kept = dict.fromkeys(filter(keep, paths))
    warn_left_out([path for path in paths if path not in kept], why)
    return list(kept)


def warn_left_out(paths: Sequence[Path], why: str) -> None:
    if paths:
        console.warn(f"Left out {console.count(len(paths), 'file')} ({why}): {first_few(paths, 3)}")


def require_memory(size: int, path: Path, fix: str) -> None:
    if size > (free := free_memory()):
        raise ConfigError(
            f"{path} unpacks to {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is free.",
            fix,
        )


def free_memory() -> int:
    limits = [psutil.virtual_memory().available]
    # A container's own limit.
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
