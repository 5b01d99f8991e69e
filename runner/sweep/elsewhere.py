"""A sweep's job under another launcher, perhaps in another process or on another machine."""

import os
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from runner import console
from runner.config.compose import folder_at, make_job
from runner.config.job import Job
from runner.records.folder import MANIFEST
from runner.records.summary import Summary
from runner.signals import PREEMPTION, Stop
from runner.sweep.manifest import Abandoned, read_manifest


def train_elsewhere(flags: list[str], config: DictConfig) -> float | None:
    """The task function that Hydra's launchers call."""
    # submitit ignores SIGTERM, and requeues a job from its handler of the preemption signal.
    # That handler must wait until the run is saved.
    requeues = [number for number in PREEMPTION if callable(signal.getsignal(number))]
    stop = Stop([signal.SIGINT, *requeues]) if requeues else Stop()

    from runner.sweep.execute import result_line
    from runner.sweep.tasks import attempt
    from runner.training.plan import Services
    from runner.training.train import train

    job = _job(flags, config)
    summary = attempt(partial(train, [job], Services(stop=stop), brief=True))
    if stop.signal in requeues:
        if summary and summary.finished:
            stop.signal = None
        else:
            os.kill(os.getpid(), stop.signal)
    if summary or not stop.requested:
        console.say(f"{job.name}: {result_line(job, summary)}")
    stop.raise_if_requested()
    if summary is None and job.settings.sweep.fail_fast:
        raise Abandoned
    return score(job, summary)


def _job(flags: list[str], config: DictConfig) -> Job:
    hydra: Any = HydraConfig.get()
    folder = Path(hydra.runtime.output_dir)
    whole = OmegaConf.create({"hydra": hydra, **dict(config.items_ex(resolve=False))})
    OmegaConf.set_readonly(whole.hydra, False)
    OmegaConf.copy_cache(config, whole)
    job, sweep_folder = make_job(whole, flags, folder), folder_at(whole, "hydra.sweep.dir")
    job = replace(job, name=" ".join(job.origin.overrides), group=sweep_folder.name)
    if not (sweep_folder / MANIFEST).exists():
        return job
    manifest = read_manifest(sweep_folder)
    names = {sweep_folder / listed.folder: listed.name for listed in manifest.runs}
    return replace(job, name=names.get(folder, job.name), group=manifest.group)


def score(job: Job, summary: Summary | None) -> float | None:
    """What a sweeper that searches gets back from a job."""
    completed = summary and summary.status == "completed"
    return summary.metrics.get(job.settings.compare.metric) if summary and completed else None
