"""A sweep's job under another launcher, perhaps in another process or on another machine."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from runner.base import console
from runner.base.errors import FailFast
from runner.base.signals import PREEMPTION, Stop
from runner.config.job import Job
from runner.hydra_app.config_to_job import folder_at, make_job
from runner.store.old_defaults import keep_old_defaults, old_job_in
from runner.store.run_folder import MANIFEST
from runner.store.secrets_file import load_secrets
from runner.store.summary import Summary
from runner.store.sweep_manifest import read_manifest
from runner.sweep.progress import result_line


def launched_job(flags: list[str], config: DictConfig) -> float | None:
    """The task function that Hydra's launchers call."""
    stop = Stop.under_launcher()

    from runner.sweep.work_item import attempt
    from runner.training.shared_services import Services

    job = _job(flags, config)
    load_secrets(job.folder)
    summary = attempt(job, Services(stop=stop))
    if summary and summary.finished and stop.signal in PREEMPTION:
        stop.signal = None
    elif not (summary and summary.finished):
        stop.pass_on_warning()
    if summary or not stop.requested:
        console.say(f"{job.name}: {result_line(job, summary)}")
    stop.raise_if_requested()
    if summary is None and job.sweep.fail_fast:
        raise FailFast
    return score(job, summary)


def _job(flags: list[str], config: DictConfig) -> Job:
    hydra: Any = HydraConfig.get()
    folder = Path(hydra.runtime.output_dir)
    whole = OmegaConf.create({"hydra": hydra, **dict(config.items_ex(resolve=False))})
    OmegaConf.set_readonly(whole.hydra, False)
    OmegaConf.copy_cache(config, whole)
    job, sweep_folder = make_job(whole, flags, folder), folder_at(whole, "hydra.sweep.dir")
    job = keep_old_defaults(job, old_job_in(sweep_folder))
    job = replace(job, name=" ".join(job.origin.overrides), wandb_group=sweep_folder.name)
    if not (sweep_folder / MANIFEST).exists():
        return job
    manifest = read_manifest(sweep_folder)
    for listed in manifest.runs:
        if sweep_folder / listed.folder == folder:
            job = replace(job, name=listed.name, short=listed.short)
    return replace(job, wandb_group=manifest.group)


def score(job: Job, summary: Summary | None) -> float | None:
    """The value that a searching sweeper, such as Optuna's, gets back from a job."""
    completed = summary and summary.status == "completed"
    return summary.metrics.get(job.compare.metric) if summary and completed else None
