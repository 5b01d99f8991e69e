"""wandb mirrors a run's files. Whatever goes wrong with it, training goes on."""

import os
import secrets
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

from runner.base import console
from runner.base.errors import first_line
from runner.base.files import shown
from runner.config.sections import LoggerKeys

# Seconds to wait for the server, when a run opens and when it closes.
_OPENING, _CLOSING = 10, 60
_MOST_PRIVATE_FIRST = ("disabled", "offline", "online")


class Wandb:
    """The connection to wandb. It remembers a failure, so that a sweep waits and warns once."""

    def __init__(self) -> None:
        self._unusable: set[str] = set()

    def load(self, keys: LoggerKeys) -> None:
        """Import it now, so that forked workers need not. `open` reports a failure."""
        if (mode := _mode(keys.mode)) != "disabled":
            with suppress(Exception):
                _imported(mode)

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
    ) -> "Mirror":
        """`earlier` is the `Mirror.record` of a run to continue."""
        record = {"id": secrets.token_hex(4), "sent": 0, **(earlier or {})}
        wanted = _mode(keys.mode)
        modes = {"disabled": [], "offline": ["offline"]}.get(wanted, ["online", "offline"])
        problem, asked = None, False
        for mode in (mode for mode in modes if mode not in self._unusable):
            try:
                wandb = _imported(mode)
                if mode == "online" and not _has_key():
                    if wanted == "online":
                        raise RuntimeError("no API key; run `wandb login`")
                    continue
                asked = True
                run = wandb.init(
                    id=record["id"],
                    resume="allow" if earlier and mode == "online" else None,
                    project=keys.project or os.environ.get("WANDB_PROJECT", "runner"),
                    entity=keys.entity,
                    name=keys.name or name,
                    group=keys.group or group,
                    job_type=job_type,
                    tags=keys.tags or None,
                    config=config,
                    dir=folder,
                    mode=mode,
                    reinit="create_new",
                    # Console capture would store every redraw of the progress bars.
                    settings=wandb.Settings(
                        console="off", silent=True, init_timeout=_OPENING, finish_timeout=_CLOSING
                    ),
                )
            except Exception as error:
                self._unusable.add(mode)
                problem = problem or _gist(error)
                if mode == "online" and asked:
                    # wandb still holds the id of a run that timed out, and refuses it.
                    record.update(id=secrets.token_hex(4), sent=0)
                continue
            if problem:
                console.warn(f"wandb could not go online ({problem}). Logging offline instead.")
            return Mirror(run, {**record, "mode": mode, "url": None if run.offline else run.url})
        if problem:
            console.warn(f"wandb failed ({problem}). Going on without it.")
        return Mirror(None, dict(earlier) if earlier else None)


class Mirror:
    def __init__(self, run: Any, record: dict[str, Any] | None) -> None:
        self._run = run
        # For the summary. `sent` is the last step that is known to have reached wandb.
        self.record = record
        self._logged = record.get("sent", 0) if record else 0

    @property
    def active(self) -> bool:
        return self._run is not None

    def log(self, values: Mapping[str, Any], step: int) -> None:
        if self._run is not None and step > self._logged:
            with self._guard():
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
        with self._guard():
            import wandb
            from PIL import Image

            media: dict[str, Any] = {
                name: wandb.Table(list(columns), rows) for name, (columns, rows) in tables.items()
            }
            media |= {name: wandb.Image(Image.open(BytesIO(png))) for name, png in images.items()}
            self.log(media, step)

    def close(self, results: Mapping[str, Any], exit_code: int) -> None:
        if self._run is not None and self.record:
            with self._guard():
                self._run.summary.update(dict(results))
                self._run.finish(exit_code)
                self.record["sent"] = self._logged
            self._run = None

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            console.warn(f"wandb failed ({_gist(error)}). Going on without it.")
            run, self._run = self._run, None
            with suppress(Exception):
                run.finish(1)


@cache
def connection() -> Wandb:
    """One for the process, as wandb's own state is, whichever launcher calls our jobs."""
    return Wandb()


def whereabouts(folder: Path, record: Mapping[str, Any] | None) -> str | None:
    """A run's address, or the command that uploads the offline runs in and under `folder`."""
    if record and record.get("url"):
        return str(record["url"])
    patterns = [p for p in ("wandb/offline-run-*", "*/wandb/offline-run-*") if any(folder.glob(p))]
    paths = [f"{shlex.quote(shown(folder))}/{pattern}" for pattern in patterns]
    return f"wandb sync {' '.join(paths)}" if paths else None


def _mode(configured: str) -> str:
    """The more private of logger.mode and WANDB_MODE."""
    from_environment = os.environ.get("WANDB_MODE", "").replace("dryrun", "offline")
    return next((m for m in _MOST_PRIVATE_FIRST if m in (configured, from_environment)), "auto")


def _imported(mode: str) -> Any:
    if mode == "offline":
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb


def _has_key() -> bool:
    import wandb

    session = wandb.setup(wandb.Settings(silent=True))
    # `wandb offline` and `wandb disabled` write to a settings file.
    if session.settings.mode in ("offline", "disabled", "dryrun"):
        return False
    return bool(wandb.login(prompt=False, verify=False))


def _gist(error: Exception) -> str:
    return first_line(error).partition(". ")[0] or type(error).__name__
