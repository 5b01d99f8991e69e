"""Writing and reading checkpoint files, which load without running any code."""

import hashlib
import re
import shutil
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.base import console
from runner.base.errors import ConfigError, first_line
from runner.base.files import atomic_write, display_path, writing_to
from runner.store.history import read_history
from runner.store.migrate import require_known_format
from runner.store.run_folder import CHECKPOINTS

FORMAT = 2

_NAME = re.compile(r"step_(\d+)\.pt")
_NUMPY = "__numpy__"


class UnsavableState(ConfigError):
    """A state that holds more than tensors and plain values."""


class CorruptCheckpoint(ConfigError):
    """A file that is not a whole checkpoint."""


def saved_steps(folder: Path) -> dict[int, Path]:
    """A run's checkpoints, oldest first."""
    paths = (folder / CHECKPOINTS).glob("step_*.pt")
    return dict(sorted((int(m[1]), path) for path in paths if (m := _NAME.fullmatch(path.name))))


def path_of(folder: Path, step: int) -> Path:
    return folder / CHECKPOINTS / f"step_{step}.pt"


def shards_of(path: Path) -> Path:
    return path.with_suffix(".shards")


def save(folder: Path, state: Mapping[str, Any], sharded: bool = False) -> None:
    """Write step_N.pt. If `sharded`, the shards are on disk already, and this lists them."""
    path = path_of(folder, state["step"])
    shards = {"shards": _digests(shards_of(path))} if sharded else {}
    write_tensors(path, {"format": FORMAT, **shards, **pack(state)})


def write_tensors(path: Path, value: Any) -> None:
    with writing_to(path.parent):
        path.parent.mkdir(exist_ok=True)
        with atomic_write(path) as file:
            torch.save(value, file)


def prune(folder: Path, keep: Collection[int]) -> None:
    # This also finds shards whose .pt file a kill prevented.
    for path in {each.with_suffix(".pt") for each in (folder / CHECKPOINTS).glob("step_*.*")}:
        if (match := _NAME.fullmatch(path.name)) and int(match[1]) not in keep:
            remove(path)


def remove(path: Path) -> None:
    with writing_to(path.parent):
        path.unlink(missing_ok=True)
        if shards_of(path).exists():
            shutil.rmtree(shards_of(path))


def read_with_shards(path: Path) -> dict[str, Any]:
    if "shards" not in (state := read(path)):
        return state
    # Importing it takes a second.
    from runner.training.checkpoint import shards

    return shards.read(shards_of(path), state)


def read(path: Path) -> dict[str, Any]:
    """Read a checkpoint. If it has shards, verify their checksums but do not load them."""
    whole = False
    try:
        # torch does not check the archive's checksums, and would load a flipped bit.
        with zipfile.ZipFile(path) as archive:
            whole = archive.testzip() is None
        state = torch.load(path, map_location="cpu", weights_only=True) if whole else None
    except Exception as error:
        # Not CorruptCheckpoint: a run goes back past a damaged checkpoint, and then deletes it.
        if whole or isinstance(error, PermissionError | MemoryError):
            raise ConfigError(
                f"{display_path(path)} is damaged, or cannot be read here: {first_line(error)}",
                "Use the machine and the torch that wrote it, or delete it to go back.",
            ) from None
        state = None
    if isinstance(state, dict) and isinstance(state.get("format"), int):
        require_known_format(path, state["format"], FORMAT)
        intact = "shards" not in state or state["shards"] == _digests(shards_of(path))
        if intact and state.keys() >= {"step", "run", "engine"}:
            return _unpack(state)  # type: ignore[no-any-return]
    raise CorruptCheckpoint(f"{display_path(path)} is damaged, or is not a checkpoint.")


def usable_steps(folder: Path) -> Iterator[int]:
    """The steps of the intact checkpoints that metrics.jsonl reaches, newest first."""
    rows = sum(1 for _ in read_history(folder))
    saved = saved_steps(folder)
    ahead = [step for step in saved if step > rows]
    if len(ahead) > 1 or (ahead and len(saved) == 1):
        raise ConfigError(
            f"{display_path(folder)} has a checkpoint of step {ahead[-1]:,}, but its "
            f"metrics.jsonl can be read only to step {rows:,}.",
            "Restore metrics.jsonl, or delete the later checkpoints to train those steps again.",
        )
    for step, path in reversed(saved.items()):
        try:
            read(path)
            if step in ahead:
                raise CorruptCheckpoint(
                    f"{display_path(path)} is ahead of metrics.jsonl, which ends at {rows:,}."
                )
        except CorruptCheckpoint as error:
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
    raise UnsavableState(
        f"{where} holds a {type(value).__name__}, which a checkpoint cannot.",
        "Have state_dict return tensors, arrays, numbers, strings, and lists and dicts of those.",
    )


def _digests(folder: Path) -> dict[str, str]:
    found = {}
    for path in [*folder.glob(".metadata"), *folder.glob("*.distcp")]:
        with path.open("rb") as file:
            found[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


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
