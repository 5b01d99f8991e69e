"""Reading an offline wandb run back from its file of length-prefixed protobuf records."""

import json
import struct
from dataclasses import dataclass, field

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4


@dataclass
class OfflineRun:
    info: object = None
    config: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    exit_code: int | None = None


def records(data):
    position, parts = HEADER, b""
    while position + HEADER <= len(data):
        if (left := BLOCK - position % BLOCK) < HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += HEADER + length
        parts += data[position - length : position]
        if kind in (WHOLE, LAST):
            yield Record.FromString(parts)
            parts = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_runs(folder):
    """Each offline run in a run's or a sweep's own `wandb` folder, oldest first."""
    runs = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        runs.append(run := OfflineRun())
        for record in records(path.read_bytes()):
            kind = record.WhichOneof("record_type")
            if kind == "run":
                run.info, run.config = record.run, values(record.run.config.update)
            elif kind == "history":
                run.history.append(values(record.history.item))
            elif kind == "summary":
                run.summary |= values(record.summary.update)
            elif kind == "exit":
                run.exit_code = record.exit.exit_code
    return runs
