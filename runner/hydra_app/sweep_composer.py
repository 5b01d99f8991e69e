"""Composing a sweep's jobs, and giving each the folder and Hydra settings that it runs with."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from runner.base import console
from runner.base.errors import ConfigError, UnknownKeyError
from runner.config.job import Job
from runner.config.overrides import key_of, without
from runner.config.same_experiment import within
from runner.hydra_app.config_to_job import flags_of, folder_at, job_overrides, make_job
from runner.hydra_app.run_job import as_hydra_job, result_of
from runner.hydra_app.slurm_keys import slurm_keys
from runner.store.old_defaults import keep_old_defaults, old_job_in
from runner.sweep.job_checks import check_with_data, require_comparable
from runner.sweep.launch_context import LaunchContext, Wrapper, moved

if TYPE_CHECKING:
    from runner.training.shared_services import Services

_ANNOUNCE_CHECKS_ABOVE = 200


class SweepComposer(LaunchContext):
    def __init__(self, context: HydraContext, master: DictConfig) -> None:
        folder = folder_at(master, "hydra.sweep.dir")
        super().__init__(folder, slurm_keys(master, folder))
        self._context, self._master = context, master
        self._old_job = old_job_in(folder)
        # These settings of Hydra's work on one job at a time.
        keys = ("hydra.callbacks", "hydra.job.chdir", "hydra.output_subdir")
        self.in_process = next((f"{k} is set" for k in keys if OmegaConf.select(master, k)), None)
        # By a job's overrides.
        self._configs: dict[tuple[str, ...], DictConfig] = {}
        # The overridden keys that some job left out, since its options do not have them.
        self._dropped: dict[str, UnknownKeyError] = {}

    def read(self, overrides: Sequence[Sequence[str]]) -> list[Job]:
        """Compose each job, and find the mistakes that need neither data nor torch."""
        if len(overrides) > _ANNOUNCE_CHECKS_ABOVE:
            console.say(f"Checking {len(overrides):,} jobs.")
        jobs = [self.compose(list(words)) for words in overrides]
        self._require_each_key_used(jobs)
        require_comparable(jobs)
        return jobs

    def check(self, jobs: Sequence[Job], services: "Services", **how: bool) -> list[Job]:
        """Find the mistakes that need the data. `how` goes to `check_with_data`."""
        how = {**how, "here": False} if self.slurm else how

        def checked(job: Job) -> Job:
            try:
                return check_with_data(job, services, **how)
            except ConfigError as error:
                return checked(self._without_unknown_key(job.origin.overrides, error))

        from runner.training.data_cache import grouped_by_data

        done = {n: checked(jobs[n]) for n in grouped_by_data(range(len(jobs)), jobs.__getitem__)}
        jobs = [done[number] for number in sorted(done)]
        self._require_each_key_used(jobs)
        self._dropped = {}
        return jobs

    def place(self, job: Job, number: int) -> Job:
        config = self._configs[tuple(job.origin.overrides)]
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
        folder = folder_at(config, "hydra.sweep.dir", "hydra.sweep.subdir")
        if not job.origin.uses_own_folder:
            return moved(job, folder)
        kept = ("name", "short", "data_fingerprint", "steps", "notices")
        known = {name: getattr(job, name) for name in kept}
        placed = self._job(config, folder)
        return replace(placed.sized(job.examples, job.tokens), **known)

    def wrapper(self, job: Job) -> Wrapper:
        config = self._configs[tuple(job.origin.overrides)]
        return partial(_under_hydra, self._context, config, job.folder)

    def forget_jobs(self) -> None:
        """A job must be composed again before it is placed or wrapped."""
        self._configs.clear()

    def _require_each_key_used(self, jobs: Sequence[Job]) -> None:
        """A key applies to the options that have it, and is a mistake only if none does."""
        kept = {key_of(override) for job in jobs for override in job.origin.overrides}
        given = set(map(key_of, job_overrides(self._master)))
        for key, error in self._dropped.items():
            # A preset's key may lose its options when the user narrows that preset's sweep.
            narrowed = key not in given and key.partition(".")[0] in given
            if key not in kept and not narrowed:
                raise error

    def compose(self, overrides: list[str]) -> Job:
        config = self._context.config_loader.load_sweep_config(self._master, overrides)
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = 0
        try:
            job = self._job(config, self.folder / "0")
        except ConfigError as error:
            return self._without_unknown_key(overrides, error)
        self._configs[tuple(job.origin.overrides)] = config
        return job

    def _job(self, config: DictConfig, folder: Path) -> Job:
        return keep_old_defaults(make_job(config, flags_of(self._context), folder), self._old_job)

    def _without_unknown_key(self, overrides: list[str], error: ConfigError) -> Job:
        """The job without the key that it does not have. Any other mistake is raised."""
        if not isinstance(error, UnknownKeyError):
            where = f"In the job: {' '.join(overrides)}" if overrides else ""
            raise ConfigError(str(error), where) from None
        keys = [key for key in map(key_of, overrides) if within(key, [error.key])]
        if not keys:
            raise error
        for key in keys:
            self._dropped.setdefault(key, error)
        return self.compose(without(overrides, *keys))


def _under_hydra(
    context: HydraContext, config: DictConfig, folder: Path, work: Callable[[], Any]
) -> Any:
    return result_of(as_hydra_job(context, config, folder, work))
