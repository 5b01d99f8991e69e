"""TensorBoard's event files. A run may have several, some of them in subfolders."""

import re
from collections.abc import Iterator
from pathlib import Path

from runner.base.extras import optional_module
from runner.importers.column_names import SPLITS
from runner.importers.run_log import RunLog
from runner.tabular.read_table import warn_half_written

_FILES = "*tfevents*"


def is_log(path: Path) -> bool:
    return path.match(_FILES)


def read(folder: Path) -> RunLog | None:
    log, has_events = _read_files(folder), any(folder.glob(_FILES))
    for child in sorted(filter(Path.is_dir, folder.iterdir())):
        part = _read_files(child) if has_events or child.name in SPLITS else RunLog(child, "")
        prefixes = tuple(tag.replace("/", "_") + "_" for tag in part.metrics)
        if part.metrics and child.name in SPLITS:
            # Keras writes a folder for each split.
            names = {tag: f"{child.name}/{tag}" for tag in part.metrics}
        elif child.name.startswith(prefixes):
            # `add_scalars` writes one for each curve.
            names = dict.fromkeys(part.metrics, child.name)
        elif part.config and re.fullmatch(r"\d+\.\d+", child.name):
            # `add_hparams` writes one that is named by the time.
            names = {tag: tag for tag in part.metrics if tag not in log.metrics}
        else:
            log.subfolders.append(child)
            continue
        log.add_config(part.config)
        for tag, name in names.items():
            log.add_metrics({name: part.metrics[tag]}, part.steps[tag])
    return log if log.metrics else None


def _read_files(folder: Path) -> RunLog:
    log = RunLog(folder, "TensorBoard")
    # Their names begin with the time at which each was opened.
    for path in sorted(filter(Path.is_file, folder.glob(_FILES))):
        events = optional_module("tensorboard.compat.proto.event_pb2", path)
        hparams = optional_module("tensorboard.plugins.hparams.plugin_data_pb2", path)
        tensors = optional_module("tensorboard.util.tensor_util", path)
        for event in map(events.Event.FromString, _records(path)):
            for value in event.summary.value:
                plugin = value.metadata.plugin_data
                if plugin.plugin_name == "hparams":
                    start = hparams.HParamsPluginData.FromString(plugin.content).session_start_info
                    for name, held in start.hparams.items():
                        if kind := held.WhichOneof("kind"):
                            log.config[name] = getattr(held, kind)
                elif value.HasField("simple_value"):
                    log.add_metrics({value.tag: value.simple_value}, event.step)
                elif plugin.plugin_name == "scalars" or value.tag in log.metrics:
                    number = tensors.make_ndarray(value.tensor).item()
                    log.add_metrics({value.tag: number}, event.step)
    return log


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
