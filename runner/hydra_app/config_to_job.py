"""Turning a composed Hydra config into a checked `Job`, before any folder is made."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from runner.base.errors import ConfigError, first_line, show
from runner.base.files import absolute
from runner.base.ranks import world_size
from runner.config.job import TOP_LEVEL, Job, Origin, read_job
from runner.config.overrides import key_of
from runner.config.same_experiment import flatten
from runner.config.secrets import digests, hide_config
from runner.hydra_app.config_loader import ConfigLoader
from runner.hydra_app.interpolations import require_bounded, user_variables
from runner.hydra_app.parse_overrides import single_value
from runner.hydra_app.run_job import as_hydra_config
from runner.hydra_app.secrets import with_references
from runner.schema.parts import PARTS


@contextmanager
def resolving(config: DictConfig) -> Iterator[None]:
    """Let `${hydra:...}` see this config, and turn a failed interpolation into a short error."""
    try:
        with as_hydra_config(config):
            yield
    except MissingMandatoryValue as error:
        key = error.full_key
        raise ConfigError(f"{key} is required.", f"Add {key}=...") from None
    except OmegaConfBaseException as error:
        raise ConfigError(
            f"{error.full_key} cannot be resolved: {first_line(error)}", "Correct its ${...}."
        ) from None


def flags_of(context: HydraContext) -> list[str]:
    """The flags that say where configs are, such as `-cd DIR`."""
    assert isinstance(context.config_loader, ConfigLoader)
    return context.config_loader.flags


def job_overrides(config: DictConfig) -> list[str]:
    """The overrides that the config was composed with, except those of `hydra.*`."""
    return list(_unresolved(config.hydra.overrides.task))


def resolve(config: DictConfig, sections: Collection[str] = ()) -> dict[str, Any]:
    """The job's part of a config, or some sections of it, as plain values without secrets."""
    return _resolve(config, _as_written(config), sections)


def _resolve(
    config: DictConfig, raw: dict[str, Any], sections: Collection[str] = ()
) -> dict[str, Any]:
    # Walking a DictConfig is slow, and most have nothing to fill in.
    unresolved = {key for key, value in raw.items() if "${" in str(value) or "???" in str(value)}
    if unresolved or raw.keys() - set(TOP_LEVEL):
        raw = {**raw, "hydra": _unresolved(config.hydra)}
    require_bounded(raw)
    left_out = {"hydra", *user_variables(raw, map(key_of, job_overrides(config)))}
    keys = [key for key in raw if key not in left_out and (not sections or key in sections)]
    with resolving(config):
        resolved = {key: _plain((config if key in unresolved else raw)[key]) for key in keys}
        if "oc.env" in str(raw):
            resolved = with_references(config, resolved)
    return hide_config(resolved)


def _as_written(config: DictConfig) -> dict[str, Any]:
    """The job's part of a config, with each `${...}` as it stands."""
    return {str(k): _unresolved(v) for k, v in config.items_ex(resolve=False) if k != "hydra"}


def _unresolved(value: Any) -> Any:
    return OmegaConf.to_container(value, enum_to_str=True) if OmegaConf.is_config(value) else value


def _plain(value: Any) -> Any:
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True, enum_to_str=True)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, Path) else value


def folder_at(config: DictConfig, *keys: str) -> Path:
    with resolving(config):
        names = [str(OmegaConf.select(config, key, throw_on_missing=True)) for key in keys]
    return absolute(config.hydra.runtime.cwd / Path(*names).expanduser())


def make_job(config: DictConfig, flags: list[str], folder: Path) -> Job:
    with open_dict(config.hydra.runtime):
        config.hydra.runtime.output_dir = str(folder)
    raw, chosen = _as_written(config), _unresolved(config.hydra.runtime.choices)
    resolved = _resolve(config, raw)
    origin = Origin(
        overrides=job_overrides(config),
        flags=flags,
        choices={group: chosen[group] for group in (*PARTS, "experiment") if chosen.get(group)},
        formulas={k: show(v) for k, v in flatten(raw) if "${" in str(v)},
        environment=digests(dict(flatten(resolved))),
        working_folder=config.hydra.runtime.cwd,
        folder=str(folder),
    )
    return read_job(resolved, world_size(), origin=origin, folder=folder)


def overridden(job: Job, overrides: list[str]) -> Job:
    """A stored job, with the keys that `resume` was given."""
    if not overrides:
        return job
    config = OmegaConf.create(job.config)
    loggers = {"logger=none": "logger.mode=disabled", "logger=wandb": "logger.mode=auto"}
    for word in overrides:
        given = single_value(loggers.get(word, word))
        if given is None or given[0] in job.origin.choices:
            raise ConfigError(
                f"resume cannot take {word}: it goes on with the stored experiment.",
                "It takes keys like trainer.device=cpu. For another schedule, use branch_from=. "
                "For more runs, give the larger sweep the same hydra.sweep.dir.",
            )
        OmegaConf.update(config, *given, force_add=True)
    known = {name: getattr(job, name) for name in ("origin", "folder", "name", "wandb_group")}
    return read_job(_unresolved(config), job.processes, **known)
