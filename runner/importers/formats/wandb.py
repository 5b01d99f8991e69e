"""wandb's run folders. Each has a `.wandb` file of protobuf records."""

import json
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from runner.base.extras import optional_module
from runner.config.same_experiment import flatten
from runner.importers.run_log import RunLog
from runner.tabular.read_table import warn_half_written

_FILE = "run-*.wandb"
# The file is in LevelDB's log format: blocks of records, of which a long one is cut into parts.
_BLOCK, _HEADER, _LAST_PARTS = 32768, 7, (1, 4)
# wandb's own `_step` comes last, since it may only count the calls of `log`.
_STEP_KEYS = ("epoch", "train/epoch", "trainer/global_step", "global_step", "step", "iter", "_step")


def is_log(path: Path) -> bool:
    return path.match(_FILE)


def read(folder: Path) -> RunLog | None:
    if not (path := next(folder.glob(_FILE), None)):
        return None
    log = RunLog(folder, "wandb", run_id=path.name)
    # What was assigned to `run.summary`, and not logged since.
    summary: dict[str, Any] = {}
    messages = optional_module("wandb.proto.wandb_internal_pb2", path)
    for record in map(messages.Record.FromString, _records(path)):
        kind = record.WhichOneof("record_type")
        if kind in ("run", "config"):
            config = _values((record.run if kind == "run" else record).config.update)
            log.add_config({k: v for k, v in config.items() if not k.startswith("_wandb")})
            if record.run.display_name:
                log.config["run_name"] = record.run.display_name
        elif kind == "history":
            row = _values(record.history.item)
            log.add_metrics(row, _step(row, record.history.step.num))
            summary = {name: value for name, value in summary.items() if name not in row}
        elif kind == "summary":
            summary.update(flatten(_values(record.summary.update)))
        elif kind == "exit":
            log.ending = "failed" if record.exit.exit_code else None
    end = _step(log.metrics, log.last_step)
    for name, value in summary.items():
        log.add_metrics({name: value}, log.steps.get(name, end))
    return log


def _step(row: dict[str, Any], default: float) -> float:
    return next((row[key] for key in _STEP_KEYS if type(row.get(key)) in (int, float)), default)


def _values(items: Iterable[Any]) -> dict[str, Any]:
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(path: Path) -> Iterator[bytes]:
    """wandb has no reader of its files in Python."""
    parts, torn = b"", False
    with path.open("rb") as file:
        place = _HEADER
        while block := file.read(_BLOCK):
            while place + _HEADER <= len(block):
                _, size, kind = struct.unpack_from("<IHB", block, place)
                place += _HEADER + size
                parts += block[place - size : place]
                if kind in _LAST_PARTS and place <= len(block):
                    yield parts
                    parts = b""
            torn, place = len(block) < _BLOCK and place != len(block), 0
    if parts or torn:
        warn_half_written(path)
