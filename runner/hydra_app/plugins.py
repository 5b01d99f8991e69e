"""What our Hydra sweeper and launcher do: hand the jobs to a `Sweep`."""

from collections.abc import Mapping, Sequence
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from runner.base import console, ranks
from runner.base.errors import ConfigError
from runner.base.files import display_path
from runner.base.garbage_collection import importing
from runner.config.job import Job, read_section
from runner.config.overrides import names_launcher
from runner.config.sections import LimitKeys
from runner.hydra_app.config_to_job import flags_of, job_overrides, resolve
from runner.hydra_app.external_launcher import score
from runner.hydra_app.parse_overrides import expand
from runner.hydra_app.run_job import result_of
from runner.hydra_app.secrets import hide_words
from runner.hydra_app.slurm_keys import SLURM_LAUNCHER
from runner.hydra_app.sweep_composer import SweepComposer
from runner.store.results import Result
from runner.sweep.job_checks import overview, warn_once

_OUR_LAUNCHER = "hydra_plugins.runner_sweep.RunnerLauncher"


def sweep(
    context: HydraContext,
    task: TaskFunction,
    master: DictConfig,
    params: Mapping[str, Any],
    overrides: Sequence[str],
) -> None:
    ours = is_ours(master)
    composer = SweepComposer(context, master)
    most = read_section(LimitKeys, resolve(master, ["limits"]), "limits").jobs
    jobs = composer.read(expand(params, overrides, context.config_loader, most))

    with importing():
        from runner.sweep.driver import Sweep

    launcher = hide_words([word for word in master.hydra.overrides.hydra if names_launcher(word)])
    with Sweep(composer, ["-m", *flags_of(context), *overrides, *launcher]) as sweep:
        with sweep.services.processes.sharing_errors():
            checked = composer.check(jobs, sweep.services, here=ours)
        sweep.add(checked, whole=True)
        added = list(sweep.jobs.values())
        console.say(f"Sweep of {overview(added, len(jobs))}, in {display_path(composer.folder)}")
        warn_once(added)
        if composer.slurm and (mode := master.hydra.sweep.get("mode")):
            # As Hydra's launcher does.
            composer.folder.chmod(int(str(mode), 8))
        if ours:
            sweep.run()
        else:
            hand_to_launcher(context, task, master, sweep.hand_over())


def is_ours(master: DictConfig) -> bool:
    """Whether a `Sweep` trains the jobs, or has SLURM train them. Other launchers get them."""
    target = master.hydra.launcher._target_
    if target != _OUR_LAUNCHER and ranks.world_size() > 1:
        raise ConfigError("Another launcher cannot run under torchrun.", "Remove hydra/launcher=.")
    return target in (_OUR_LAUNCHER, SLURM_LAUNCHER)


def hand_to_launcher(
    context: HydraContext, task: TaskFunction, master: DictConfig, jobs: Mapping[int, Job]
) -> None:
    """`jobs` must be numbered consecutively."""
    launcher = Plugins.instance().instantiate_launcher(context, task, master)
    for returned in launcher.launch([job.origin.overrides for job in jobs.values()], min(jobs)):
        result_of(returned)


def launch(
    context: HydraContext, master: DictConfig, overrides: Sequence[Sequence[str]]
) -> list[JobReturn]:
    """Our launcher under another sweeper, which may call it many times, with a few jobs each."""
    composer = SweepComposer(context, master)
    jobs = composer.read(overrides)

    from runner.sweep.driver import Sweep

    with Sweep(composer, ["-m", *flags_of(context), *job_overrides(master)]) as sweep:
        with sweep.services.processes.sharing_errors():
            jobs = composer.check(jobs, sweep.services)
        numbers = sweep.add(jobs)
        warn_once(list(sweep.jobs.values()))
        sweep.run()
        results = list(map(sweep.result, numbers))
    scores = [score(r.job, r.summary) if isinstance(r, Result) else None for r in results]
    return [
        JobReturn(words, status=JobStatus.COMPLETED, _return_value=value)
        for words, value in zip(overrides, scores, strict=True)
    ]
