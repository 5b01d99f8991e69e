"""Writing files so that a crash leaves the old one or the new one, never half of either."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

from runner.base.errors import WriteError

_USERS_FOLDER: ContextVar[Path] = ContextVar("users_folder")


@contextmanager
def atomic_write(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
    # The rename survives a power cut only once the folder is synced. Not every system can.
    with suppress(OSError):
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_bytes(path: Path, content: bytes) -> None:
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_text(value))


def json_text(value: Any) -> str:
    return json.dumps(json_safe(value), indent=2) + "\n"


def json_safe(value: Any) -> Any:
    """`value` with None for each non-finite number, which JSON cannot hold."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return value


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn a full disk or a read-only folder into a clear error."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save raises a RuntimeError of its own while it handles the OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise WriteError(
            f"Could not write to {folder}: {cause.strerror or cause}.",
            "Make room there, or make it writable. What was saved before is intact.",
        ) from None


@contextmanager
def displaying_paths_from_cwd() -> Iterator[None]:
    """Keep `display_path` relative to the user's shell, though `resume` or `hydra.job.chdir`
    changes the working folder."""
    token = _USERS_FOLDER.set(Path.cwd())
    try:
        yield
    finally:
        _USERS_FOLDER.reset(token)


def absolute(path: str | Path) -> Path:
    """With `~` and `..` worked out, and links left as they are."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def display_path(path: Path) -> str:
    """A path for the terminal: from the folder that the user is in, if it lies inside that."""
    home = _USERS_FOLDER.get(Path.cwd())
    text = str(path.relative_to(home) if home in path.parents else path)
    return f"./{text}" if text.startswith("-") else text
