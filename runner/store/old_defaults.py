"""A command that made a folder under an earlier release still describes that folder."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from runner.base.errors import ConfigError
from runner.base.secrets import reveal
from runner.config.job import CONFIG_FORMAT, Job, read_job
from runner.config.overrides import key_of
from runner.config.secrets import hide_config
from runner.store.migrate.configs import with_old_defaults
from runner.store.run_folder import CHECKPOINTS, MANIFEST, is_run, stored_job
from runner.store.summary import read_summary
from runner.store.sweep_manifest import read_manifest


def old_job_in(folder: Path) -> Job | None:
    """A job of the run or the sweep in this folder, if an earlier release began that."""
    job = None
    # Whoever goes on to use the folder reports a damaged file.
    with suppress(ConfigError):
        if is_run(folder):
            job = stored_job(folder, read_summary(folder))
        elif (folder / MANIFEST).is_file():
            manifest = read_manifest(folder)
            job = manifest.job(0, folder, manifest.processes)
    return job if job and job.origin.config_format < CONFIG_FORMAT else None


def keep_old_defaults(job: Job, old: Job | None) -> Job:
    """A new job, with the defaults of the release that began its folder (`old_job_in`), or that
    trained the run which it branches from."""
    if old:
        # That release stored the values of environment variables, not references to them.
        job = replace(job, config=hide_config(reveal(job.config)))
    elif job.branch_from:
        path = Path(job.branch_from).expanduser()
        old = old_job_in(path.parent.parent if path.parent.name == CHECKPOINTS else path)
    if not old:
        return job
    format = old.origin.config_format
    config = with_old_defaults(job.config, map(key_of, job.origin.overrides), old.config, format)
    origin = replace(job.origin, config_format=format)
    return read_job(config, job.processes, origin=origin, folder=job.folder)
