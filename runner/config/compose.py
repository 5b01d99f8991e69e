"""Driving Hydra ourselves, so that a config is checked before any folder is made."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, run_job
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from runner.config.experiment import flatten
from runner.config.job import Job, Origin
from runner.config.loader import Loader
from runner.config.options import BUILT_IN
from runner.config.settings import PARTS, read_settings
from runner.config.source import ConfigFolder
from runner.errors import ConfigError
from runner.files import writing_to
from runner.ranks import world_size


def start_hydra(config_dir: str | None, config_name: str | None) -> Hydra:
    version.setbase("1.3")
    Plugins.instance().register(ConfigFolder)
    search_path = create_config_search_path(f"runner://{BUILT_IN}")
    flags = ["-cn", config_name] if config_name else []
    if config_dir and not Path(config_dir).expanduser().is_dir():
        raise ConfigError(
            f"-cd {config_dir} is not a folder.", "Name the one that holds your configs."
        )
    # Each goes just before ours, so -cd wins over conf/, and both over the built-in options.
    for name in filter(None, (config_dir, "conf")):
        folder = Path(name).expanduser().resolve()
        if folder.is_dir() and folder != BUILT_IN.resolve():
            search_path.prepend("user", f"runner://{folder}", SearchPathQuery(provider="main"))
    flags += ["-cd", config_dir] if config_dir else []
    return Hydra("runner", Loader(search_path, flags))


@contextmanager
def resolving(config: DictConfig) -> Iterator[None]:
    """Let `${hydra:...}` see this config, and put a failed interpolation in few words."""
    holder = HydraConfig.instance()
    before = holder.cfg
    holder.set_config(config)
    try:
        yield
    except MissingMandatoryValue as error:
        key = error.full_key
        raise ConfigError(f"{key} is required.", f"Add {key}=...") from None
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(
            f"{error.full_key} cannot be resolved: {reason}", "Correct its ${...}."
        ) from None
    finally:
        holder.cfg = before
        OmegaConf.set_readonly(config.hydra, False)


def flags_of(context: HydraContext) -> list[str]:
    assert isinstance(context.config_loader, Loader)
    return context.config_loader.flags


def resolve(config: DictConfig, sections: Collection[str] = ()) -> dict[str, Any]:
    """The job's part of a config, or some sections of it, as plain values."""
    keys = [key for key in config if key != "hydra" and (not sections or key in sections)]
    with resolving(config):
        return {str(key): _plain(config[key]) for key in keys}


def _unresolved(value: Any) -> Any:
    return OmegaConf.to_container(value) if OmegaConf.is_config(value) else value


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
    return Path(os.path.normpath(config.hydra.runtime.cwd / Path(*names).expanduser()))


def make_job(config: DictConfig, flags: list[str], folder: Path) -> Job:
    with open_dict(config.hydra.runtime):
        config.hydra.runtime.output_dir = str(folder)
    settings = read_settings(resolve(config), world_size())
    raw = {str(k): _unresolved(v) for k, v in config.items_ex(resolve=False) if k != "hydra"}
    chosen = config.hydra.runtime.choices
    origin = Origin(
        overrides=list(config.hydra.overrides.task._iter_ex(resolve=False)),
        flags=flags,
        choices={group: chosen[group] for group in (*PARTS, "experiment") if chosen.get(group)},
        formulas={k: v for k, v in flatten(raw) if isinstance(v, str) and "${" in v},
        working_folder=config.hydra.runtime.cwd,
        folder=str(folder),
    )
    return Job(settings, origin, folder)


def as_hydra_job(
    context: HydraContext, config: DictConfig, folder: Path, work: Callable[[], Any]
) -> JobReturn:
    """Call `work` with Hydra's callbacks, logging, `job.chdir` and `job.env_set` around it."""
    key = "hydra.runtime.output_dir"
    OmegaConf.update(config, key, str(folder).replace("${", "\\${"))
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return run_job(lambda _: work(), config, key, None, context)


def result_of(returned: JobReturn) -> Any:
    if returned.status == JobStatus.FAILED:
        # Not `.return_value`, which prints a line of its own first.
        raise returned._return_value
    return returned.return_value
