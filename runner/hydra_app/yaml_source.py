"""A Hydra config source that reads a folder of YAML files, however they were saved."""

import io
import pickle
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.base.errors import ConfigError, first_line
from runner.base.read_text import read_text
from runner.base.secrets import hide
from runner.config.secrets import hide_config
from runner.config.sections import LimitKeys
from runner.schema.yaml_limits import require_within_limits, too_large

_SUFFIXES = (".yaml", ".yml", ".YAML", ".YML")
_BYTES_PER_VALUE = 200


class ConfigFolder(ConfigSource):
    """Unlike Hydra's own, it takes `.yml`, byte-order marks and UTF-16, and has short errors."""

    max_values = LimitKeys.config_values

    @staticmethod
    def scheme() -> str:
        return "runner"

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = set()
        for path in Path(self.path, config_path).iterdir():
            kind = ObjectType.GROUP if path.is_dir() else ObjectType.CONFIG
            wanted = results_filter in (None, kind) and not path.name.startswith((".", "__"))
            if wanted and (path.is_dir() or path.suffix in _SUFFIXES):
                names.add(path.name if path.is_dir() else path.stem)
        return sorted(names)

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        assert path is not None
        if path.stat().st_size > _BYTES_PER_VALUE * self.max_values:
            raise too_large(str(path), self.max_values)
        text = read_text(path)
        try:
            config = pickle.loads(_parse(text, path, self.max_values))
            # Hydra stops looking for `# @package` at the first other comment.
            bare = re.sub(r"(?m)^(---|#(?!\s*@package\b).*)$", "", text)
            header = self._get_header_dict(bare)
            if config_path.startswith("experiment/") and not header["package"]:
                # A preset sets the whole config's keys, whether or not it says so.
                header["package"] = "_global_"
        except yaml.YAMLError as error:
            raise _yaml_error(path, text, error) from None
        except ConfigError:
            raise
        except (OmegaConfBaseException, OSError, ValueError) as error:
            problem = f"{path} is not a valid config: {first_line(error)}"
            raise ConfigError(problem, "Correct it.") from None
        if not isinstance(config, DictConfig):
            raise ConfigError(f"{path} holds a list.", "Write lines of `key: value`.")
        if self.provider == "user" and not config_path.startswith("hydra/"):
            values: Any = OmegaConf.to_container(config)
            config = OmegaConf.create(hide_config(values))
        return ConfigResult(self.provider, self.full_path(), config, header)

    def _file(self, config_path: str) -> Path | None:
        stem = config_path.removesuffix(".yaml").removesuffix(".yml")
        # A user's folder may hold another project's config.yaml, which must not replace ours.
        if stem == "config" and self.provider == "user":
            return None
        paths = (Path(self.path, stem + suffix) for suffix in _SUFFIXES)
        return next((path for path in paths if path.is_file()), None)


@lru_cache(maxsize=64)
def _parse(text: str, path: Path, max_values: int) -> bytes:
    """Hydra reads each file anew for each choice of options. Unpickling is the quickest copy."""
    require_within_limits(text, path, max_values)
    return pickle.dumps(OmegaConf.load(io.StringIO(text)))


def _yaml_error(path: Path, text: str, error: yaml.YAMLError) -> ConfigError:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return ConfigError(f"{path} is not text that YAML allows.", "Save it as UTF-8.")
    line = "".join(text.splitlines()[mark.line : mark.line + 1])
    fix = "Use spaces, not tabs." if "\t" in line else "Check its indentation, quotes and brackets."
    if "\xa0" in text:
        fix = "It has no-break spaces, as text from a web page does. Replace them with spaces."
    return ConfigError(
        f"{path}, line {mark.line + 1}, is not valid YAML: {getattr(error, 'problem', '')}.",
        f"{hide(line.strip())}\n{fix}".lstrip(),
    )
