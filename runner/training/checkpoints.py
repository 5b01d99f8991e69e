"""Checkpoints: what exact continuation needs, in files that load without running any code."""

import re
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.base import console
from runner.base.errors import ConfigError
from runner.base.files import atomic_write, require_known_format, shown, writing_to
from runner.records.folder import CHECKPOINTS
from runner.records.history import read_history

FORMAT = 1

_NAME = re.compile(r"step_(\d+)\.pt")
_NUMPY = "__numpy__"


class Unsavable(ConfigError):
    """A state that holds more than tensors and plain values."""


class Damaged(ConfigError):
    """A file that is not a whole checkpoint."""


def saved_steps(folder: Path) -> dict[int, Path]:
    """A run's checkpoints, oldest first."""
    paths = (folder / CHECKPOINTS).glob("step_*.pt")
    return dict(sorted((int(m[1]), path) for path in paths if (m := _NAME.fullmatch(path.name))))


def path_of(folder: Path, step: int) -> Path:
    return folder / CHECKPOINTS / f"step_{step}.pt"


def save(folder: Path, state: Mapping[str, Any]) -> None:
    write_tensors(path_of(folder, state["step"]), {"format": FORMAT, **pack(state)})


def write_tensors(path: Path, value: Any) -> None:
    with writing_to(path.parent):
        path.parent.mkdir(exist_ok=True)
        with atomic_write(path) as file:
            torch.save(value, file)


def prune(folder: Path, keep: Collection[int]) -> None:
    for step, path in saved_steps(folder).items():
        if step not in keep:
            with writing_to(folder):
                path.unlink()


def read(path: Path) -> dict[str, Any]:
    try:
        # torch does not check the archive's checksums, and would load a flipped bit.
        with zipfile.ZipFile(path) as archive:
            whole = archive.testzip() is None
        state = torch.load(path, map_location="cpu", weights_only=True) if whole else None
    except (PermissionError, MemoryError) as error:
        raise ConfigError(f"{shown(path)} cannot be read: {error!r}.") from None
    except Exception:
        state = None
    if isinstance(state, dict) and isinstance(state.get("format"), int):
        require_known_format(path, state["format"], FORMAT)
        if state.keys() >= {"step", "run", "engine"}:
            return _unpack(state)  # type: ignore[no-any-return]
    raise Damaged(f"{shown(path)} is damaged, or is not a checkpoint.")


def usable_steps(folder: Path) -> Iterator[int]:
    """Those of the checkpoints that are whole, and that the history reaches, newest first."""
    rows = sum(1 for _ in read_history(folder))
    for step, path in reversed(saved_steps(folder).items()):
        try:
            read(path)
            if step > rows:
                raise Damaged(f"{shown(path)} is ahead of metrics.jsonl, which ends at {rows:,}.")
        except Damaged as error:
            console.warn(f"{error} Going back to what was saved before it.")
        else:
            yield step


def pack(value: Any, where: str = "") -> Any:
    """`value` in the types that `weights_only=True` loads."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return {_NUMPY: torch.from_numpy(np.array(value)), "scalar": isinstance(value, np.generic)}
    plain = (bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
    if value is None or type(value) in plain or isinstance(value, torch.Tensor):
        return value
    if type(value) in (list, tuple, set):
        return type(value)(pack(item, where) for item in value)
    if isinstance(value, dict):
        packed = {pack(k, where): pack(v, f"{where}.{k}".lstrip(".")) for k, v in value.items()}
        return _with_metadata(packed, value)
    raise Unsavable(
        f"{where} holds a {type(value).__name__}, which a checkpoint cannot.",
        "Have state_dict return tensors, arrays, numbers, strings, and lists and dicts of those.",
    )


def _unpack(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unpack, value))
    if not isinstance(value, dict):
        return value
    if _NUMPY in value:
        array = value[_NUMPY].numpy()
        return array[()] if value["scalar"] else array
    return _with_metadata({key: _unpack(item) for key, item in value.items()}, value)


def _with_metadata(items: dict[Any, Any], original: dict[Any, Any]) -> dict[Any, Any]:
    """A module's state_dict carries its layers' versions as an attribute."""
    if not hasattr(original, "_metadata"):
        return items
    result = OrderedDict(items)
    result._metadata = original._metadata  # type: ignore[attr-defined]
    return result
