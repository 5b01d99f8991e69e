"""Finding and reading the run folders of Lightning, transformers, timm, TensorBoard and wandb."""

import csv
import io
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from runner.base.errors import first_line
from runner.base.extras import MissingExtra
from runner.base.text import read_text
from runner.config.sections import LimitKeys
from runner.importers.column_names import ENTRY, SEED, SPLITS, spelt_like
from runner.importers.event_files import read_events, read_wandb
from runner.importers.external_log import Trail
from runner.schema.yaml_limits import require_within_limits
from runner.store.run_folder import MANIFEST, has_our_config
from runner.tabular.read_table import warn_half_written

_DEEPEST = 8
_STATE, _EVENTS, _WANDB = "trainer_state.json", "*tfevents*", "run-*.wandb"
# Each trainer's table of steps, the columns that may count them, and the file of its keys.
_HISTORIES = {
    "Lightning": ("metrics.csv", ("step", "epoch"), "hparams.yaml"),
    "timm": ("summary.csv", ("epoch",), "args.yaml"),
}


@dataclass
class Logs:
    trails: list[Trail] = field(default_factory=list)
    # The folders that could not be read, and why.
    damaged: dict[Path, str] = field(default_factory=dict)
    _seen: set[Path] = field(default_factory=set)
    _by_wandb_id: dict[str, Trail] = field(default_factory=dict)

    def search(self, folder: Path, depth: int = _DEEPEST) -> "Logs":
        ours = has_our_config(folder) or (folder / MANIFEST).exists()
        if ours or folder.resolve() in self._seen:
            return self
        self._seen.add(folder.resolve())
        try:
            trail, others = self._read(folder)
        except MissingExtra:
            raise
        except Exception as error:
            # Each format has its own errors for a damaged file.
            self.damaged[folder] = f"cannot be read: {first_line(error)}"
            return self
        if trail:
            trail.written = max(path.lstat().st_mtime for path in folder.iterdir())
            self.trails.append(trail)
        for other in others if depth else ():
            self.search(other, depth - 1)
        return self

    def _read(self, folder: Path) -> tuple[Trail | None, list[Path]]:
        """The run that this folder is, and the subfolders that may be others."""
        children = sorted(p for p in folder.iterdir() if p.is_dir() and p.name[0] != ".")
        for path in folder.glob(_WANDB):
            # A resumed run has a folder for each stretch, all with one id.
            new = path.name not in self._by_wandb_id
            trail = self._by_wandb_id.setdefault(path.name, Trail(folder, "wandb"))
            read_wandb(path, trail)
            return trail if new else None, []
        found = _history(folder) or _trainer_state(folder)
        found, others = (found, []) if found else _events(folder, children)
        for name in ("config.yaml", "args.yaml", "hparams.yaml") if found else ():
            if found and (folder / name).is_file():
                found.configure(_plain_yaml(folder / name))
        # wandb's `latest-run` is a link to one of its neighbours.
        return found, sorted(others, key=Path.is_symlink)


def is_log(path: Path) -> bool:
    """Whether a file is of one run, and so stands for its folder."""
    if path.name == _STATE or path.match(_EVENTS) or path.match(_WANDB):
        return True
    for name, counters, keys in _HISTORIES.values():
        if path.name == name and path.is_file():
            with path.open(errors="replace") as file:
                columns = file.readline(2**16).strip().split(",")
            # Someone's table of runs may have the same name.
            alone = bool({*counters} & {*columns}) and not spelt_like(f"{SEED}|{ENTRY}", columns)
            return alone or path.with_name(keys).is_file()
    return False


def _history(folder: Path) -> Trail | None:
    for kind, (name, counters, _) in _HISTORIES.items():
        if is_log(path := folder / name):
            whole, _, rest = read_text(path).rpartition("\n")
            if rest:
                warn_half_written(path)
            trail = Trail(folder, kind)
            for row in csv.DictReader(io.StringIO(whole)):
                counter = next(filter(row.__contains__, counters), "")
                # timm has repeated its header on resuming.
                if row.get(counter) not in (counter, "", None):
                    trail.log(row, float(row[counter]))
            return trail
    return None


def _trainer_state(folder: Path) -> Trail | None:
    """Never training_args.bin beside it, which is a pickle."""
    states = []
    saved = [p for p in folder.glob(f"checkpoint-*/{_STATE}") if p.parent.name[11:].isdigit()]
    saved.sort(key=lambda path: -int(path.parent.name[11:]))
    for path in [*folder.glob(_STATE), *saved]:
        try:
            states.append((json.loads(read_text(path)), path in saved))
        except json.JSONDecodeError:
            warn_half_written(path)
            continue
        if path in saved:
            break
    if not states:
        return None
    state, in_checkpoint = max(states, key=lambda each: each[0]["global_step"])
    trail = Trail(folder, "transformers")
    for row in state["log_history"]:
        trail.log(row, row["step"])
    if rates := [row["learning_rate"] for row in state["log_history"] if "learning_rate" in row]:
        trail.config["highest_logged_lr"] = max(rates)
    trail.configure(
        {"batch_size": state.get("train_batch_size"), **(state.get("trial_params") or {})}
    )
    if state["global_step"] < (planned := state.get("max_steps") or 0):
        trail.ending = f"stopped at step {state['global_step']:,} of {planned:,}"
        trail.stale = in_checkpoint
    return trail


def _events(folder: Path, children: list[Path]) -> tuple[Trail | None, list[Path]]:
    trail, others = _own_events(folder), []
    has_own = any(folder.glob(_EVENTS))
    for child in children:
        split = child.name in SPLITS
        part = _own_events(child) if split or has_own else Trail(child, "")
        tags = [tag.replace("/", "_") + "_" for tag in part.metrics]
        if part.metrics and split:
            # Keras has a folder for each split.
            names = {tag: f"{child.name}/{tag}" for tag in part.metrics}
        elif tags and child.name.startswith(tuple(tags)):
            # `add_scalars` has one for each curve.
            names = dict.fromkeys(part.metrics, child.name)
        elif part.config and re.fullmatch(r"\d+\.\d+", child.name):
            # `add_hparams` has one that is named by the time.
            names = {tag: tag for tag in part.metrics if tag not in trail.metrics}
        else:
            others.append(child)
            continue
        trail.configure(part.config)
        for tag, name in names.items():
            trail.log({name: part.metrics[tag]}, part.steps[tag])
    return trail if trail.metrics else None, others


def _own_events(folder: Path) -> Trail:
    trail = Trail(folder, "TensorBoard")
    # Their names begin with the time at which each was opened.
    for path in sorted(filter(Path.is_file, folder.glob(_EVENTS))):
        read_events(path, trail)
    return trail


class _Untagged(yaml.SafeLoader):
    """Reads a Python object's tag as plain values, and so runs nothing."""

    def construct_undefined(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return node.value or node.tag.rpartition(":")[2]


_Untagged.add_constructor(None, _Untagged.construct_undefined)


def _plain_yaml(path: Path) -> dict[str, Any]:
    require_within_limits(text := read_text(path), path, LimitKeys.config_values)
    values = yaml.load(text, _Untagged)
    return values if isinstance(values, dict) else {}
