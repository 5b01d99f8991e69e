"""Logging a run to wandb. Whatever goes wrong with that, training goes on."""

import os
import secrets
import shlex
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from runner.base import console
from runner.base.errors import ConfigError, first_line
from runner.base.files import absolute, display_path
from runner.base.garbage_collection import importing
from runner.base.idle_imports import import_when_idle
from runner.base.secrets import hide, redact
from runner.config.sections import LoggerKeys
from runner.store import summary

# Seconds to wait for the server, when a run opens and when it closes.
_SECONDS_TO_OPEN, _SECONDS_TO_CLOSE = 10, 60
_MOST_PRIVATE_FIRST = ("disabled", "offline", "online")


@contextmanager
def _argv_without_secrets() -> Iterator[None]:
    """wandb records `sys.argv`, and has no setting for it."""
    argv, sys.argv = sys.argv, [redact(word) for word in hide(sys.argv)]
    try:
        yield
    finally:
        sys.argv = argv


class Wandb:
    """The connection to wandb. It remembers a failure, so that a sweep waits and warns once."""

    def __init__(self) -> None:
        self.unusable: set[str] = set()
        self._taken: set[str] = set()
        # By a sweep's folder: what its first run learnt from git, which the others need not ask.
        self._git: dict[Path, dict[str, Any]] = {}

    def load(self, keys: LoggerKeys) -> None:
        """Import it now, so that forked workers need not. `open` reports a failure."""
        if (mode := _most_private(keys.mode, os.environ.get("WANDB_MODE"))) != "disabled":
            with suppress(Exception), importing():
                _import_wandb(mode)
            # wandb imports it to log the comparison's table.
            import_when_idle("pandas")

    @_argv_without_secrets()
    def open(
        self,
        keys: LoggerKeys,
        folder: Path,
        *,
        name: str,
        group: str | None,
        config: dict[str, Any],
        earlier: Mapping[str, Any] | None = None,
        job_type: str = "train",
        stands_alone: bool = True,
    ) -> "WandbRun":
        """`earlier` is the `WandbRun.record` of a run to continue.

        WANDB_RUN_ID, which `wandb agent` sets, goes to the first run that `stands_alone`: a lone
        run or a sweep's comparison, but no run inside a sweep.
        """
        record = {"id": secrets.token_hex(4), "sent": 0, **(earlier or {})}
        given = os.environ.get("WANDB_RUN_ID")
        if given and stands_alone and given not in self._taken and "mode" not in record:
            record["id"] = given
            self._taken.add(given)
        wanted, problem = _most_private(keys.mode, os.environ.get("WANDB_MODE")), None
        # Most of the time that a run takes to open. A sweep's comparison has the requirements.
        in_a_sweep = {"x_save_requirements": False, **self._git.get(folder.parent, {})}
        for mode in (mode for mode in ("online", "offline") if mode not in self.unusable):
            asked = False
            try:
                if wanted != "disabled":
                    wandb = _import_wandb(wanted)
                    settings = wandb.setup(wandb.Settings(silent=True)).settings
                    # `wandb offline` and `wandb disabled` write to a settings file.
                    wanted = _most_private(
                        wanted, settings.mode if settings.mode != "online" else None
                    )
                if wanted == "disabled" or (wanted, mode) == ("offline", "online"):
                    continue
                if mode == "online" and not wandb.login(prompt=False, verify=False):
                    if wanted == "online":
                        raise RuntimeError("no API key; run `wandb login`")
                    continue
                asked = True
                # While this is set, wandb gives every run the agent's id.
                settings.sweep_id = (
                    os.environ.get("WANDB_SWEEP_ID") if record["id"] == given else None
                )
                run = wandb.init(
                    id=record["id"],
                    resume="allow" if earlier and mode == "online" else None,
                    project=keys.project or settings.project or "runner",
                    entity=keys.entity,
                    name=keys.name or settings.run_name or name,
                    group=keys.group or settings.run_group or group,
                    job_type=settings.run_job_type or job_type,
                    tags=keys.tags or None,
                    config=config,
                    dir=os.environ.get("WANDB_DIR") or folder,
                    mode=mode,
                    reinit="create_new",
                    settings=wandb.Settings(
                        # Console capture would store every redraw of the progress bars.
                        console="off",
                        silent=True,
                        **({} if stands_alone else in_a_sweep),
                        init_timeout=_SECONDS_TO_OPEN,
                        finish_timeout=_SECONDS_TO_CLOSE,
                        finish_timeout_raises=True,
                    ),
                )
            except Exception as error:
                self.unusable.add(mode)
                problem = problem or _first_sentence(error)
                if mode == "online" and asked:
                    _release_id(record["id"])
                continue
            if problem:
                console.warn(f"wandb could not go online ({problem}). Logging offline instead.")
            if not stands_alone and folder.parent not in self._git:
                self._git[folder.parent] = _git_settings(run.settings)
            return WandbRun(run, _new_record(record, run, mode, folder), self)
        if problem:
            console.warn(f"wandb failed ({problem}). Going on without it.")
        return WandbRun(None, dict(earlier) if earlier else None, self)


def _git_settings(found: Any) -> dict[str, Any]:
    """With these, wandb records the same commit and remote, and starts no git process."""
    if not (found.git_commit or found.git_remote_url):
        return {"disable_git": True}
    remote = found.git_remote_url or ""
    return {"git_root": found.git_root, "git_commit": found.git_commit, "git_remote_url": remote}


def _release_id(run_id: str) -> None:
    """wandb still holds the id of a run that could not open, and would refuse it."""
    import wandb

    with suppress(Exception):
        wandb.setup().assert_service().inform_finish(run_id=run_id)


def _new_record(record: dict[str, Any], run: Any, mode: str, folder: Path) -> dict[str, Any]:
    files = absolute(run.settings.sync_dir)
    files = files.relative_to(folder) if files.is_relative_to(folder) else files
    return {
        "id": run.id,
        # The server has nothing of what was logged offline.
        "sent": 0 if (record.get("mode"), mode) == ("offline", "online") else record["sent"],
        "mode": mode,
        "url": None if run.offline else run.url,
        "unsent": [*record.get("unsent", ()), str(files)],
    }


class WandbRun:
    """One run in wandb. With no `run`, as when wandb is off or has failed, it logs nothing."""

    def __init__(self, run: Any, record: dict[str, Any] | None, wandb: Wandb | None = None) -> None:
        self._run, self._wandb = run, wandb
        # For the summary. `sent` is the last step that is known to have reached wandb, and `unsent`
        # has the folders of wandb's that hold what the server is not known to have.
        self.record = record
        self._logged = record.get("sent", 0) if record else 0
        self._closing: Future[None] | None = None

    @property
    def active(self) -> bool:
        return self._run is not None

    def log(self, values: Mapping[str, Any], step: int) -> None:
        if self._run is not None and step > self._logged:
            with self._dropped_on_error():
                self._run.log(dict(values), step=step, commit=True)
                self._logged = step

    def log_media(
        self,
        tables: Mapping[str, tuple[list[str], list[list[Any]]]],
        images: Mapping[str, bytes],
        step: int,
    ) -> None:
        """`tables` are column names and rows; `images` are PNGs."""
        if self._run is None:
            return
        with self._dropped_on_error():
            import wandb

            media: dict[str, Any] = {
                name: wandb.Table(list(columns), rows) for name, (columns, rows) in tables.items()
            }
            with TemporaryDirectory() as folder:
                for number, (name, png) in enumerate(images.items()):
                    # It copies a file, but would encode an image again.
                    (path := Path(folder, f"{number}.png")).write_bytes(png)
                    media[name] = wandb.Image(str(path))
                self.log(media, step)

    def close(self, results: Mapping[str, Any], exit_code: int) -> None:
        """Send the rest in the background, so that the other runs of a stack need not wait."""
        if self._run is not None:
            with self._dropped_on_error():
                self._run.summary.update(dict(results))
                sender = ThreadPoolExecutor(1)
                self._closing = sender.submit(_finish, self._run, exit_code)
                sender.shutdown(wait=False)
            self._run = None

    def settle(self) -> bool:
        """Wait for a `close`. Returns whether there was one."""
        closing, self._closing = self._closing, None
        if not (closing and self.record and self._wandb):
            return False
        if not (error := closing.exception()):
            self.record["sent"] = self._logged
            if self.record["mode"] == "online":
                self.record["unsent"] = []
        elif self.record["mode"] not in self._wandb.unusable:
            self._wandb.unusable.add(self.record["mode"])
            console.warn(
                f"wandb has not sent all of the run ({_first_sentence(error)}). It is on the disk."
            )
        return True

    @contextmanager
    def _dropped_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            console.warn(f"wandb failed ({_first_sentence(error)}). Going on without it.")
            run, self._run = self._run, None
            with suppress(Exception):
                run.finish(1)


def _finish(run: Any, exit_code: int) -> None:
    log = absolute(run.settings.log_internal)
    run.finish(exit_code)
    # It returns as usual if the server has refused the rows, and says so only in its log.
    if not run.offline and b"filestream: fatal error" in log.read_bytes():
        raise RuntimeError("the server refused it")


@cache
def connection() -> Wandb:
    """One for the process, as wandb's own state is, whichever launcher calls our jobs."""
    return Wandb()


def wandb_location(folder: Path, record: Mapping[str, Any] | None) -> str | None:
    """A run's address, and the command that uploads what is unsent in and under `folder`."""
    records = {folder: record or {}}
    for path in folder.glob(f"*/{summary.NAME}"):
        with suppress(ConfigError):
            records[path.parent] = summary.read_summary(path.parent).wandb or {}
    patterns = ["wandb/offline-run-*", "*/wandb/offline-run-*"]
    if records[folder].get("unsent") == []:
        del patterns[0]
    paths = [f"{shlex.quote(display_path(folder))}/{p}" for p in patterns if any(folder.glob(p))]
    paths += [
        shlex.quote(display_path(home / name))
        for home, own in sorted(records.items())
        for name in own.get("unsent", ())
        if not name.startswith("wandb/offline-run-")
    ]
    if any(Path(name).name.startswith("run-") for name in paths):
        paths.insert(0, "--include-online")
    lines = [records[folder].get("url"), paths and f"wandb sync {' '.join(paths)}"]
    return "\n        ".join(str(line) for line in lines if line) or None


def _most_private(*asked: str | None) -> str:
    modes = [mode.replace("dryrun", "offline") for mode in asked if mode]
    return next((mode for mode in _MOST_PRIVATE_FIRST if mode in modes), "auto")


def _import_wandb(mode: str) -> Any:
    if mode == "offline":
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb


def _first_sentence(error: BaseException) -> str:
    return first_line(error).partition(". ")[0] or type(error).__name__
