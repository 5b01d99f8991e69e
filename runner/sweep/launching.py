"""What our Hydra sweeper and launcher do, and what a job does under another launcher."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from runner import console
from runner.config.compose import as_hydra_job, flags_of, folder_at, make_job, result_of
from runner.config.job import Job
from runner.files import shown
from runner.records.folder import MANIFEST, locked, previous_run
from runner.records.summary import Summary
from runner.sweep.expand import expand
from runner.sweep.layout import lay_out
from runner.sweep.manifest import Abandoned, read_manifest
from runner.sweep.plan import Planned, Planner, distinct, overview, warn_once

if TYPE_CHECKING:
    from runner.training.plan import Services

_OUR_LAUNCHER = "hydra_plugins.runner_sweep.RunnerLauncher"


def sweep(
    context: HydraContext,
    task: TaskFunction,
    master: DictConfig,
    params: Mapping[str, Any],
    overrides: Sequence[str],
) -> None:
    planner = Planner(context, master)
    read = planner.read(expand(params, overrides, context.config_loader))

    from runner.training.plan import Services

    services = Services()
    planned = distinct(planner.check(read, services))
    command = ["-m", *flags_of(context), *overrides]
    # Once to refuse a wrong folder before touching it, and again under its lock.
    lay_out(planner, planned, command)
    with locked(planner.folder):
        planned, manifest = lay_out(planner, planned, command)
        manifest.write(planner.folder)
        console.say(f"Sweep of {overview(planned, len(read))}, in {shown(planner.folder)}")
        warn_once(planned)
        if master.hydra.launcher._target_ == _OUR_LAUNCHER:
            _execute(context, planned, services)
            return
        launcher = Plugins.instance().instantiate_launcher(context, task, master)
        for returned in launcher.launch([one.job.origin.overrides for one in planned], 0):
            result_of(returned)


def launch(
    context: HydraContext, master: DictConfig, jobs: Sequence[Sequence[str]]
) -> list[JobReturn]:
    """Our launcher under another sweeper, which may call it many times, with a few jobs each."""
    planner = Planner(context, master)
    read = planner.read(jobs)

    from runner.training.plan import Services

    services = Services()
    checked = planner.check(read, services)
    command = ["-m", *flags_of(context), *master.hydra.overrides.task._iter_ex(resolve=False)]
    with locked(planner.folder):
        planned, manifest = lay_out(planner, distinct(checked), command, whole=False)
        manifest.write(planner.folder)
        warn_once(planned)
        _execute(context, planned, services)
    scores = {one.identity: _score(one.job, previous_run(one.job)) for one in planned}
    return [
        JobReturn(overrides, status=JobStatus.COMPLETED, _return_value=scores[one.identity])
        for overrides, one in zip(jobs, checked, strict=True)
    ]


def _execute(context: HydraContext, planned: Sequence[Planned], services: "Services") -> None:
    from runner.sweep.execute import Work, execute

    def around(index: int, work: Work) -> Summary:
        one = planned[index]
        summary: Summary = result_of(as_hydra_job(context, one.config, one.job.folder, work))
        return summary

    lengths = [one.schedule.end if one.schedule else 1 for one in planned]
    execute([one.job for one in planned], lengths, services, around)


def train_elsewhere(flags: list[str], config: DictConfig) -> float | None:
    """The task function that other launchers call, perhaps in another process."""
    from runner.sweep.execute import attempt, result_line
    from runner.training.plan import Services
    from runner.training.train import train

    hydra: Any = HydraConfig.get()
    folder = Path(hydra.runtime.output_dir)
    whole = OmegaConf.create({"hydra": hydra, **dict(config.items_ex(resolve=False))})
    OmegaConf.set_readonly(whole.hydra, False)
    OmegaConf.copy_cache(config, whole)
    job = make_job(whole, flags, folder)
    sweep_folder = folder_at(whole, "hydra.sweep.dir")
    job = replace(job, name=" ".join(job.origin.overrides), group=sweep_folder.name)
    if (sweep_folder / MANIFEST).exists():
        manifest = read_manifest(sweep_folder)
        names = {sweep_folder / listed.folder: listed.name for listed in manifest.runs}
        job = replace(job, name=names.get(folder, job.name), group=manifest.group)

    services = Services()
    summary = attempt(job, partial(train, job, services, True))
    console.say(f"{job.name}: {result_line(job, summary)}")
    services.stop.raise_if_requested()
    if summary is None and job.settings.sweep.fail_fast:
        raise Abandoned
    return _score(job, summary)


def _score(job: Job, summary: Summary | None) -> float | None:
    """What a sweeper that searches gets back from a job."""
    completed = summary and summary.status == "completed"
    return summary.metrics.get(job.settings.compare.metric) if summary and completed else None
