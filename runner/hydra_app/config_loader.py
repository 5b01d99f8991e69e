"""Hydra's config loader with our rules, and its flags. Only this file uses its private modules."""

import argparse
import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cloudpickle
from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.override_parser.types import Override, OverrideType
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from runner.base.errors import ConfigError, suggest
from runner.config.job import TOP_LEVEL
from runner.config.overrides import key_of
from runner.config.suggestions import unknown_flag
from runner.hydra_app.default_rates import pop_default_rates, set_group_rates
from runner.hydra_app.interpolations import user_variables
from runner.hydra_app.parse_overrides import check_sweeps, parse
from runner.hydra_app.yaml_source import ConfigFolder
from runner.schema.builtin_options import BUILT_IN
from runner.schema.parts import PARTS

# Composing takes a quarter of a second, and unpickling is the quickest way to copy its result.
# What is composed from our own files alone cannot change, so it serves the whole process.
_COMPOSED_FROM_BUILT_IN: dict[tuple[Any, ...], bytes] = {}
_READ_WHILE_COMPOSING = ("hydra.searchpath", "hydra.job.env_copy")


class ConfigLoader(ConfigLoaderImpl):
    """Differs from Hydra's in three ways.

    A new key needs no `+`: our schema refuses unknown keys, and can suggest the right one.
    A part given another `_target_` loses the default option's keys, which were not meant for it.
    Files are composed once for each choice of options, rather than once for each job.
    """

    def __init__(self, search_path: ConfigSearchPath, flags: list[str]) -> None:
        super().__init__(search_path)
        self.flags = flags
        self._composed: dict[tuple[Any, ...], bytes] = {}
        self._targets: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_composed": {}}

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        parsed = [parse(override) for override in overrides]
        try:
            if validate_sweep_overrides:
                check_sweeps(parsed, run_mode)
            config = self._compose(config_name, parsed, run_mode)
            if retargeted := self._retargeted(config, overrides):
                custom = [parse(f"{group}=custom") for group in retargeted]
                config = self._compose(config_name, custom + parsed, run_mode)
        except MissingConfigException as error:
            raise _unknown_option(error) from None
        except ConfigError:
            raise
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            lines = [str(error), str(error.__cause__ or "").partition("\n")[0]]
            raise ConfigError("\n".join(filter(None, lines)).strip()) from None
        task = [override for override in parsed if not override.is_hydra_override()]
        config.hydra.overrides.task = [override.input_line for override in task]
        config.hydra.overrides.hydra = [o.input_line for o in parsed if o.is_hydra_override()]
        config.hydra.runtime.cwd = str(Path.cwd())
        style = config.hydra.job.config.override_dirname
        config.hydra.job.override_dirname = get_overrides_dirname(
            task, style.exclude_keys, style.item_sep, style.kv_sep
        )
        return config

    def _compose(self, name: str | None, parsed: list[Override], mode: RunMode) -> DictConfig:
        values = [o for o in parsed if self._sets_value(o)]
        choices = [str(o.input_line) for o in parsed if not self._sets_value(o)]
        composed: list[DictConfig] = pickle.loads(self._compose_files(name, choices, mode))
        config, default_rates = composed
        variables = _variables(config)
        for override in values:
            if not override.is_sweep_override():
                keeps_type = override.is_delete() or override.is_hydra_override()
                kind = override.type if keeps_type else OverrideType.FORCE_ADD
                self._apply_overrides_to_config([replace(override, type=kind)], config)
        set_group_rates(config, default_rates)
        # Drop a user's variable once overrides have replaced every reference to it.
        typed = {override.key_or_group.partition(".")[0] for override in values}
        with open_dict(config):
            for name in variables and variables - typed - _variables(config):
                del config[name]
        return config

    def _compose_files(self, name: str | None, choices: list[str], mode: RunMode) -> bytes:
        paths = [source.path for source in self.get_sources()]
        key = (name, mode, ConfigFolder.max_values, *paths, *choices)
        if found := self._composed.get(key) or _COMPOSED_FROM_BUILT_IN.get(key):
            return found
        config = self._load_configuration_impl(name, choices, mode, True, False)
        default_rates = pop_default_rates(config)
        cache = _COMPOSED_FROM_BUILT_IN if _is_built_in(config) else self._composed
        # Hydra reloads its plugins in a launcher's worker, and pickle refuses their old classes.
        cache[key] = cloudpickle.dumps([config, default_rates])
        return cache[key]

    def _sets_value(self, override: Override) -> bool:
        """Whether it can be applied after composing, unlike the choice of a group's option."""
        key = override.key_or_group
        if override.package or key in _READ_WHILE_COMPOSING or key.startswith("hydra/"):
            return False
        if "." in key or (not override.is_sweep_override() and isinstance(override.value(), dict)):
            return True
        # Groups may also come from a folder in hydra.searchpath, which we have not seen yet.
        return not (self.repository.group_exists(key) or override.is_add() or "/" in key)

    def _retargeted(self, config: DictConfig, overrides: list[str]) -> list[str]:
        """The groups whose `_target_` is no longer that of their default option."""
        reads_users_files = bool(self._composed)
        if not (reads_users_files or any("_target_" in word for word in overrides)):
            return []
        groups, typed = [], set(map(key_of, overrides))
        for group in PARTS:
            option = config.hydra.runtime.choices.get(group)
            if group in typed or option in (None, "custom"):
                continue
            path = f"{group}/{option}"
            if path not in self._targets:
                found = self.repository.load_config(path)
                self._targets[path] = found and (
                    _target(found.config, "_target_") or _target(found.config, f"{group}._target_")
                )
            default = self._targets[path]
            if default and _target(config, f"{group}._target_") not in (None, default):
                groups.append(group)
        return groups


def _is_built_in(config: DictConfig) -> bool:
    runtime = config.hydra.runtime
    providers = {source.provider for source in runtime.config_sources}
    return (
        providers <= {"hydra", "main", "schema"}
        and config.hydra.job.config_name == "config"
        and not config.hydra.job.env_copy
        and all(
            (BUILT_IN / group / f"{option}.yaml").is_file()
            for group, option in runtime.choices.items()
            if not group.startswith("hydra/")
        )
    )


def _variables(config: DictConfig) -> set[str]:
    unknown = set(config) - {*TOP_LEVEL, "hydra"}
    return user_variables(OmegaConf.to_container(config)) if unknown else set()  # type: ignore[arg-type]


def _target(config: Any, key: str) -> Any:
    return OmegaConf.select(config, key, throw_on_resolution_failure=False)


def _unknown_option(error: MissingConfigException) -> ConfigError:
    group, _, option = (error.missing_cfg_file or "").rpartition("/")
    if not error.options:
        return ConfigError(str(error).partition("Config search path")[0].strip())
    hint = suggest(option, error.options, f"{group}=")
    return ConfigError(
        f"{group}={option} is not an option.", f"{hint}The options are: {', '.join(error.options)}."
    )


def start_loader(config_dir: str | None, config_name: str | None) -> ConfigLoader:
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
    JobRuntime().set("name", "runner")
    setup_globals()
    return ConfigLoader(search_path, flags)


def hydra_context(loader: ConfigLoader, config: DictConfig | None) -> HydraContext:
    """A context with the Hydra callbacks that `config` names."""
    return HydraContext(loader, Callbacks(config))


def _argument_parser() -> argparse.ArgumentParser:
    # Python 3.14 checks help strings as they are added, and one of Hydra's is not a string.
    with patch.object(argparse.ArgumentParser, "_check_help", lambda *_: None, create=True):
        parser = get_args_parser()
    parser.prog, parser.usage = "python -m runner", "%(prog)s [-m] [key=value ...]; see --help"
    return parser


def parse_flags(words: list[str]) -> argparse.Namespace:
    parser = _argument_parser()
    flags, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        raise unknown_flag(unknown[0], words, parser._option_string_actions)
    return flags


def show(loader: ConfigLoader, name: str, flags: argparse.Namespace) -> bool:
    """Carry out a flag such as --help or --cfg. Returns whether there was one."""
    hydra = Hydra("runner", loader)
    if flags.help:
        hydra.app_help(name, _argument_parser(), flags)
    elif flags.hydra_help:
        hydra.hydra_help(name, _argument_parser(), flags)
    elif flags.cfg:
        hydra.show_cfg(name, flags.overrides, flags.cfg, flags.package, flags.resolve)
    elif flags.info:
        hydra.show_info(flags.info, name, flags.overrides)
    elif flags.shell_completion:
        hydra.shell_completion(name, flags.overrides)
    else:
        return False
    return True
