"""Hydra's flags, and the config that a command line asks for."""

import argparse
from dataclasses import dataclass
from unittest.mock import patch

from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.types import RunMode
from omegaconf import DictConfig

from runner.config.compose import start_hydra
from runner.config.overrides import tidy
from runner.errors import ConfigError


@dataclass(frozen=True)
class Request:
    hydra: Hydra
    parser: argparse.ArgumentParser
    flags: argparse.Namespace
    overrides: list[str]

    @property
    def config_name(self) -> str:
        return str(self.flags.config_name or "config")

    def compose(self) -> DictConfig:
        """The config with every swept key left at its default."""
        return self.hydra.config_loader.load_configuration(
            self.config_name, self.overrides, RunMode.MULTIRUN
        )


def read_request(words: list[str]) -> Request:
    # Python 3.14 checks help strings as they are added, and one of Hydra's is not a string.
    with patch.object(argparse.ArgumentParser, "_check_help", lambda *_: None, create=True):
        parser = get_args_parser()
    parser.prog, parser.usage = "python -m runner", "%(prog)s [-m] [key=value ...]; see --help"
    flags = parser.parse_intermixed_args(words)
    if flags.config_path:
        raise ConfigError("--config-path would replace our configs.", "Add yours with -cd DIR.")
    if flags.experimental_rerun:
        raise ConfigError("--experimental-rerun is not offered.", "Use `resume DIR`.")
    hydra = start_hydra(flags.config_dir, flags.config_name)
    overrides = flags.overrides if flags.shell_completion else list(map(tidy, flags.overrides))
    return Request(hydra, parser, flags, overrides)
