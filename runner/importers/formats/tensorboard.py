"""TensorBoard's event files. A run may have several, some of them in subfolders."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from runner.base.extras import optional_module
from runner.importers.column_names import SPLITS
from runner.importers.run_log import RunLog
from runner.tabular.read_table import warn_half_written

_FILES = "*tfevents*"


def is_log(path: Path) -> bool:
    return path.match(_FILES)


class _Scalar(NamedTuple):
    time: float
    tag: str
    value: float
    step: int


def read(folder: Path) -> RunLog | None:
    log, has_events = RunLog(folder, "TensorBoard"), any(folder.glob(_FILES))
    scalars, log.config = _read_files(folder)
    for child in sorted(filter(Path.is_dir, folder.iterdir())):
        more, config = _read_files(child) if has_events or child.name in SPLITS else ([], {})
        if more and child.name in SPLITS:
            # Keras writes a folder for each split.
            scalars += [each._replace(tag=f"{child.name}/{each.tag}") for each in more]
        elif more and child.name.startswith(more[0].tag.replace("/", "_") + "_"):
            # `add_scalars` writes one for each curve.
            scalars += [each._replace(tag=child.name) for each in more]
        elif config and re.fullmatch(r"\d+\.\d+", child.name):
            # `add_hparams` writes one that is named by the time.
            tags = {each.tag for each in scalars}
            scalars += [each for each in more if each.tag not in tags]
        else:
            log.subfolders.append(child)
            continue
        log.config |= config
    for each in sorted(scalars, key=lambda each: each.time):
        log.add_metrics({each.tag: each.value}, each.step)
    return log if log.metrics else None


def _read_files(folder: Path) -> tuple[list[_Scalar], dict[str, Any]]:
    """The scalars and the hyperparameters in the folder's own files."""
    scalars, config, tensor_tags = [], {}, set()
    for path in sorted(filter(Path.is_file, folder.glob(_FILES))):
        events = optional_module("tensorboard.compat.proto.event_pb2", path)
        hparams = optional_module("tensorboard.plugins.hparams.plugin_data_pb2", path)
        tensors = optional_module("tensorboard.util.tensor_util", path)
        for event in map(events.Event.FromString, _records(path)):
            for value in event.summary.value:
                plugin, number = value.metadata.plugin_data, None
                if plugin.plugin_name == "hparams":
                    start = hparams.HParamsPluginData.FromString(plugin.content).session_start_info
                    for name, held in start.hparams.items():
                        if kind := held.WhichOneof("kind"):
                            config[name] = getattr(held, kind)
                elif value.HasField("simple_value"):
                    number = value.simple_value
                elif plugin.plugin_name == "scalars" or value.tag in tensor_tags:
                    # Only a tag's first value needs to name its plugin.
                    tensor_tags.add(value.tag)
                    number = tensors.make_ndarray(value.tensor).item()
                if number is not None:
                    scalars.append(_Scalar(event.wall_time, value.tag, number, event.step))
    return scalars, config


def _records(path: Path) -> Iterator[bytes]:
    """A record is its length, a checksum, its bytes and a checksum.

    TensorBoard's own reader verifies the checksums in Python, which takes minutes for a log that
    holds pictures.
    """
    left = path.stat().st_size
    with path.open("rb") as file:
        while left:
            size = int.from_bytes(file.read(12)[:8], "little")
            if (left := left - size - 16) < 0:
                return warn_half_written(path)
            yield file.read(size + 4)[:-4]
