"""A run's folder. It belongs to one experiment, and to one process at a time."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from runner.base.errors import ConfigError, show
from runner.base.files import display_path, write_text, writing_to
from runner.base.read_text import read_text
from runner.config.job import CONFIG_FORMAT, Job, read_job
from runner.config.key_roles import Role, keys_with
from runner.config.same_experiment import experiment_of, list_changes
from runner.config.secrets import hide_config
from runner.config.sections import LimitKeys
from runner.schema.yaml_limits import LOADER, require_within_limits
from runner.store import summary
from runner.store.migrate import require_known_format
from runner.store.migrate.configs import upgrade_config
from runner.store.overwrite_guard import FILES, require_safe_to_write
from runner.store.secrets_file import SECRETS, save_secrets
from runner.store.summary import Summary, read_summary

CONFIG = "config.yaml"
MODEL = "model.pt"
ENCODING = "encoding.json"
PRETRAINED = "pretrained"
CHECKPOINTS = "checkpoints"
CURVES = "curves.png"
MANIFEST = "sweep.json"
STUDY, STUDY_PLAN, STUDY_LOG = "study.json", "study_plan.json", "runs.jsonl"

_LOCK = ".lock"
_HEADER = "# The resolved config of a run of `runner`.\n"
# What `atomic_write` calls a file until it is whole.
_PARTIAL = re.compile(r"\.(.+)\.\d+\.partial")
_ELSEWHERE = "Use another folder (hydra.run.dir=...), or leave that key out to get a new one."


def dump_config(config: dict[str, Any]) -> str:
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    text = yaml.dump(config, Dumper=dumper, sort_keys=False, allow_unicode=True)
    # In a comment, so that the text remains a config that Hydra takes.
    return f"# format: {CONFIG_FORMAT}\n{text}"


def parse_config(text: str, source: Path) -> dict[str, Any]:
    try:
        require_within_limits(text, source, max(len(text), LimitKeys.config_values))
        config = yaml.load(text, LOADER)
    except ConfigError:
        raise
    except (yaml.YAMLError, ValueError):
        config = None
    if not isinstance(config, dict):
        raise ConfigError(f"{source} does not hold a run's config.")
    stated = re.search(r"^# format: (\d{1,9})\s*$", text, re.MULTILINE)
    format = int(stated[1]) if stated else 1
    require_known_format(source, format, CONFIG_FORMAT)
    # An earlier release stored secrets as they were.
    return hide_config(upgrade_config(config, format))


def write_config(folder: Path, config: dict[str, Any]) -> None:
    save_secrets(folder, config)
    write_text(folder / CONFIG, _HEADER + dump_config(config))


def read_config(folder: Path) -> dict[str, Any]:
    return parse_config(read_text(folder / CONFIG), folder / CONFIG)


def stored_job(folder: Path, summary: Summary) -> Job:
    config, known = read_config(folder), {"origin": summary.origin, "folder": folder}
    sizes = {"examples": summary.train_examples, "tokens": summary.tokens_per_example}
    try:
        return read_job(config, summary.processes, **sizes, **known)
    except ConfigError as error:
        raise ConfigError(f"{folder / CONFIG} is not a run's config: {error}") from None


def is_run(folder: Path) -> bool:
    """Also true of a run that was killed between writing its config and its summary."""
    with suppress(OSError):
        return (folder / summary.NAME).is_file() or has_our_config(folder)
    return False


def has_our_config(folder: Path) -> bool:
    with suppress(OSError), (folder / CONFIG).open("rb") as file:
        return file.readline() == _HEADER.encode()
    return False


def previous_run(job: Job) -> Summary | None:
    """The run that the job's folder already holds. Refuses one of another experiment."""
    folder = job.folder
    for name, kind in ((STUDY_PLAN, "study"), (MANIFEST, "sweep")):
        if (folder / name).exists():
            raise ConfigError(f"{display_path(folder)} holds a {kind}.", _ELSEWHERE)
    if not (folder / summary.NAME).is_file():
        # A run may be killed between writing its config and its summary.
        require_safe_to_write(folder, "run", ours=[CONFIG] if _holds_config_of(job) else [])
        return None
    previous = read_summary(folder)
    if previous.status == "failed" and not previous.steps:
        # It has nothing to lose, and the fix may well be a change of config.
        require_safe_to_write(folder, "run", ours={*FILES["run"]} - {MODEL, ENCODING, PRETRAINED})
        return None
    asked = job
    if job.examples is None:
        asked = job.sized(previous.train_examples, previous.tokens_per_example)
    stored = stored_job(folder, previous)
    changes = experiment_of(stored).changes(experiment_of(asked))
    # They change no result, but the run could not go back and measure new ones.
    if stored.metrics.keys() != job.metrics.keys():
        changes["metrics"] = f"{show(list(stored.metrics))} -> {show(list(job.metrics))}"
    if changes:
        raise ConfigError(
            f"{display_path(folder)} holds another experiment. These differ:\n"
            + list_changes(changes),
            "Keep trainer.batch_size × trainer.gradient_accumulation_steps × processes at "
            f"{previous.examples_per_update}."
            if changes.keys() <= set(keys_with(Role.UPDATE_SIZE))
            else "Keep those as they were, or start a run in another folder.\n"
            "To go on from this run under another schedule or length, use branch_from=.",
        )
    require_same_data(job, previous, folder)
    return previous


def _holds_config_of(job: Job) -> bool:
    """Not so for the copy of another run's config that a user has put there."""
    if not has_our_config(job.folder):
        return False
    stored = read_job(read_config(job.folder), job.processes, origin=job.origin)
    return not experiment_of(stored.sized(job.examples, job.tokens)).changes(experiment_of(job))


def require_same_data(job: Job, earlier: Summary, folder: Path) -> None:
    """`earlier` is the run in `folder`, which the job goes on from or is compared with."""
    if not earlier.has_same_data(job.data_fingerprint):
        raise ConfigError(
            f"The data has changed since {display_path(folder)} was trained: its fingerprint was "
            f"{earlier.data_fingerprint}, and is now {job.data_fingerprint}.",
            "Put the old data back, or start again in another folder. If only its rounding "
            f"differs, set data_fingerprint to null in {summary.NAME}.",
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees this lock when its process dies, if the disk has flock."""
    lock = FileLock(folder / _LOCK)
    try:
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout):
                # `is_locked` holds it for a moment.
                lock.acquire(timeout=0.1)
        if not lock.is_locked:
            raise ConfigError(
                f"{display_path(folder)} is being written by another process.",
                f"Wait for it to end, or use another folder. If there is none, delete {_LOCK}.",
            )
        _remove_partial_files(folder)
        yield
    finally:
        lock.release()


def is_locked(folder: Path) -> bool:
    """Whether a living process has the folder. This writes nothing."""
    import fcntl

    try:
        with (folder / _LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        # On a disk without flock, the file itself is the lock.
        return not isinstance(error, FileNotFoundError)
    return False


def _remove_partial_files(folder: Path) -> None:
    """Those that a killed process of ours left half written."""
    ours = {name for names in FILES.values() for name in names}
    for path in [*folder.glob(".*.partial"), *folder.glob(f"{CHECKPOINTS}/.step_*.partial")]:
        match = _PARTIAL.fullmatch(path.name)
        if match and (match[1] in ours or re.fullmatch(r"step_\d+\.pt", match[1])):
            path.unlink(missing_ok=True)


def discard(folder: Path, with_wandb: bool) -> None:
    """Remove a run that never made an update, and so has no checkpoints."""
    for name in (*FILES["run"], _LOCK, SECRETS):
        if (folder / name).is_file():
            (folder / name).unlink()
    if with_wandb:
        shutil.rmtree(folder / "wandb", ignore_errors=True)


@contextmanager
def removed_if_empty(folder: Path) -> Iterator[None]:
    """Leave behind none of the folders down to this one that were made and never used."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        yield
    finally:
        with suppress(OSError):
            for path in filter(Path.exists, new):
                path.rmdir()
