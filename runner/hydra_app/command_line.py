"""A parsed command line, which composes its config and starts a run or a sweep."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode, TaskFunction
from omegaconf import DictConfig, OmegaConf

from runner.base import console, ranks
from runner.base.errors import ConfigError, UnknownKeyError
from runner.config.job import Job, read_job, read_section
from runner.config.overrides import key_of
from runner.config.sections import LimitKeys
from runner.hydra_app import config_loader
from runner.hydra_app.config_to_job import folder_at, make_job, resolve
from runner.hydra_app.external_launcher import launched_job
from runner.hydra_app.parse_overrides import (
    check_sweeps,
    expand,
    normalize_override,
    parse,
    single_value,
)
from runner.hydra_app.run_job import as_hydra_job, result_of
from runner.hydra_app.secrets import hide_words, reveal_override
from runner.hydra_app.yaml_source import ConfigFolder
from runner.schema.keys import Count, read_value
from runner.store.old_defaults import keep_old_defaults, old_job_in
from runner.store.secrets_file import save_secrets

T = TypeVar("T")


class CommandLine:
    def __init__(self, words: list[str]) -> None:
        self.words = words = hide_words(words)
        self.flags = flags = config_loader.parse_flags(words)
        if flags.config_path:
            raise ConfigError("--config-path would replace our configs.", "Add yours with -cd DIR.")
        if flags.experimental_rerun:
            raise ConfigError("--experimental-rerun is not offered.", "Use `resume DIR`.")
        self.loader = config_loader.start_loader(flags.config_dir, flags.config_name)
        if not flags.shell_completion:
            flags.overrides = list(map(self._for_hydra, flags.overrides))
        # The limit on a config file's size must be known before the file is read.
        ConfigFolder.max_values = LimitKeys.config_values
        for word in flags.overrides:
            if key_of(word) == "limits.config_values" and (pair := single_value(word)):
                ConfigFolder.max_values = read_value(Count, pair[1], pair[0])
        self._name, self.keys = flags.config_name or "config", set(map(key_of, flags.overrides))

    def _for_hydra(self, word: str) -> str:
        """Hydra itself reads its own keys and the names of options, so they are not hidden."""
        key = key_of(word := normalize_override(word))
        is_group = "." not in key and self.loader.repository.group_exists(key)
        return reveal_override(word) if is_group or key.startswith("hydra") else word

    @cached_property
    def config(self) -> DictConfig:
        """The composed config, with every swept key left at its default."""
        return self.loader.load_configuration(self._name, self.flags.overrides, RunMode.MULTIRUN)

    @cached_property
    def context(self) -> HydraContext:
        return config_loader.hydra_context(self.loader, self.config)

    @property
    def overrides(self) -> list[str]:
        """All except those of `hydra.*`."""
        return [word for word in self.flags.overrides if not parse(word).is_hydra_override()]

    @property
    def sweeps(self) -> bool:
        return bool(self.flags.multirun or self.config.hydra.mode == RunMode.MULTIRUN)

    def section(self, schema: Callable[..., T], name: str) -> T:
        return read_section(schema, resolve(self.config, [name]), name)

    def expanded(self) -> list[list[str]]:
        """Each job's overrides."""
        params = OmegaConf.select(self.config, "hydra.sweeper.params") or {}
        return expand(params, self.overrides, self.loader, self.section(LimitKeys, "limits").jobs)

    def show(self) -> bool:
        """Carry out a flag such as --help or --cfg. Returns whether there was one."""
        if self.flags.cfg:
            try:
                read_job(resolve(self.config))
            except UnknownKeyError:
                raise
            except ConfigError:
                pass  # An unfinished config may be shown; a misspelt key would look accepted.
        with redirect_stdout(io.StringIO()) as printed:
            shown = config_loader.show(self.loader, self._name, self.flags)
        if shown:
            console.say(printed.getvalue().removesuffix("\n"))
        return shown

    def job(self, suffix: str = "") -> Job:
        """The job of a single run. `suffix` is added to its folder's name."""
        check_sweeps(list(map(parse, self.flags.overrides)), RunMode.RUN)
        self.config.hydra.mode = RunMode.RUN
        folder = self.folder("hydra.run.dir")
        job = make_job(self.config, self.loader.flags, folder.parent / (folder.name + suffix))
        return keep_old_defaults(job, old_job_in(job.folder))

    def run(self, job: Job, work: Callable[[Job], Any]) -> Any:
        """Call `work` as Hydra calls the task function of a single run."""
        config, callbacks = self.config, self.context.callbacks
        callbacks.on_run_start(config=config, config_name=self._name)
        returned = as_hydra_job(self.context, config, job.folder, partial(work, job))
        callbacks.on_run_end(config=config, config_name=self._name, job_return=returned)
        return result_of(returned)

    def sweep_folder(self) -> Path:
        """Switch the config to multirun mode, and return the sweep's folder."""
        self.config.hydra.mode = RunMode.MULTIRUN
        self.config.hydra.overrides.hydra.append("hydra.mode=MULTIRUN")
        if "hydra.run.dir" in self.keys and "hydra.sweep.dir" not in self.keys:
            console.warn("hydra.run.dir has no effect on a sweep. Its folder is hydra.sweep.dir.")
        return self.folder("hydra.sweep.dir")

    @property
    def task(self) -> TaskFunction:
        """What another launcher calls for each job."""
        return partial(launched_job, self.loader.flags)

    @contextmanager
    def multirun(self) -> Iterator[None]:
        self.context.callbacks.on_multirun_start(config=self.config, config_name=self._name)
        yield
        self.context.callbacks.on_multirun_end(config=self.config, config_name=self._name)

    def sweep(self) -> None:
        if not self.config.hydra.sweeper._target_.endswith(".RunnerSweeper"):
            # No sweep.json may be written before the jobs start, perhaps in other processes.
            save_secrets(self.folder("hydra.sweep.dir"), self.config)
        with self.multirun():
            Plugins.instance().instantiate_sweeper(
                hydra_context=self.context, task_function=self.task, config=self.config
            ).sweep(self.overrides)

    def folder(self, key: str) -> Path:
        """Each of torchrun's processes reads its own clock for ${now}, so all take rank 0's."""
        if ranks.world_size() > 1:
            from runner.training.shared_services import join_processes

            folder_at(self.config, key)
            OmegaConf.set_cache(
                self.config, join_processes().on_rank_zero(lambda: OmegaConf.get_cache(self.config))
            )
        return folder_at(self.config, key)
