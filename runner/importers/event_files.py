"""TensorBoard's event files and wandb's run files: each is a series of protobuf records."""

import json
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from runner.base.extras import optional_module
from runner.importers.external_log import Trail
from runner.tabular.read_table import warn_half_written

# wandb's file is LevelDB's log: blocks of records, of which a long one is cut into parts.
_BLOCK, _HEADER, _LAST_PARTS = 32768, 7, (1, 4)
_COUNTERS = ("epoch", "train/epoch", "trainer/global_step", "global_step", "step", "iter", "_step")


def read_events(path: Path, trail: Trail) -> None:
    events = optional_module("tensorboard.compat.proto.event_pb2", path)
    hparams = optional_module("tensorboard.plugins.hparams.plugin_data_pb2", path)
    tensors = optional_module("tensorboard.util.tensor_util", path)
    for event in map(events.Event.FromString, _tensorboard_records(path)):
        for value in event.summary.value:
            plugin = value.metadata.plugin_data
            if plugin.plugin_name == "hparams":
                given = hparams.HParamsPluginData.FromString(plugin.content).session_start_info
                kinds = {name: held.WhichOneof("kind") for name, held in given.hparams.items()}
                trail.configure({n: getattr(given.hparams[n], k) for n, k in kinds.items() if k})
            elif value.HasField("simple_value"):
                trail.log({value.tag: value.simple_value}, event.step)
            elif plugin.plugin_name == "scalars" or value.tag in trail.metrics:
                trail.log({value.tag: tensors.make_ndarray(value.tensor).item()}, event.step)


def _tensorboard_records(path: Path) -> Iterator[bytes]:
    """Each is its length, a checksum, its bytes and a checksum.

    TensorBoard's own reader checks those in pure Python, at minutes for a log with pictures.
    """
    left = path.stat().st_size
    with path.open("rb") as file:
        while left:
            size = int.from_bytes(file.read(12)[:8], "little")
            if (left := left - size - 16) < 0:
                return warn_half_written(path)
            yield file.read(size + 4)[:-4]


def read_wandb(path: Path, trail: Trail) -> None:
    messages = optional_module("wandb.proto.wandb_internal_pb2", path)
    for record in map(messages.Record.FromString, _wandb_records(path)):
        kind = record.WhichOneof("record_type")
        if kind in ("run", "config"):
            config = _values((record.run if kind == "run" else record).config.update)
            trail.configure({k: v for k, v in config.items() if not k.startswith("_wandb")})
            if record.run.display_name:
                trail.config["run_name"] = record.run.display_name
        elif kind == "history":
            row = _values(record.history.item)
            # wandb's own step may count no more than the calls of `log`.
            counter = next((name for name in _COUNTERS if type(row.get(name)) in (int, float)), "")
            trail.log(row, row.get(counter, record.history.step.num))
        elif kind == "summary":
            # Final values that were never logged as a row.
            row, last = _values(record.summary.update), max(trail.steps.values(), default=0)
            trail.log({k: v for k, v in row.items() if k not in trail.metrics}, last)
        elif kind == "exit":
            trail.ending = "failed" if record.exit.exit_code else None


def _values(items: Iterable[Any]) -> dict[str, Any]:
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _wandb_records(path: Path) -> Iterator[bytes]:
    """wandb no longer has a reader in Python."""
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
