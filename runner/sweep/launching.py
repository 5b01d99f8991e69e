"""What our Hydra sweeper and launcher do."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from runner import console, ranks
from runner.config.compose import flags_of, result_of
from runner.errors import ConfigError
from runner.files import shown
from runner.records.folder import previous_run
from runner.sweep.elsewhere import score
from runner.sweep.expand import expand
from runner.sweep.layout import earlier_manifest, held, lay_out
from runner.sweep.manifest import Manifest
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
    ours = master.hydra.launcher._target_ == _OUR_LAUNCHER
    if not ours and ranks.world_size() > 1:
        raise ConfigError("Another launcher cannot run under torchrun.", "Remove hydra/launcher=.")
    planner = Planner(context, master, elsewhere=not ours)
    read = planner.read(expand(params, overrides, context.config_loader))

    from runner.training.plan import Services

    services = Services()
    processes, folder = services.processes, planner.folder
    command = ["-m", *flags_of(context), *overrides]
    with processes.together():
        checked = distinct(planner.check(read, services))
        # Once to refuse a wrong folder before touching it, and again under its lock.
        lay_out(planner, checked, processes.lead(lambda: earlier_manifest(folder)), command)
    with held(folder, processes):
        with processes.together():
            manifest = processes.lead(lambda: earlier_manifest(folder))
            planned = lay_out(planner, checked, manifest, command)
        console.say(f"Sweep of {overview(list(planned.values()), len(read))}, in {shown(folder)}")
        warn_once(list(planned.values()))
        if ours:
            _arrange_and_execute(context, planner, planned, manifest, services)
            return
        manifest.alone(planned)
        manifest.write(folder)
        launcher = Plugins.instance().instantiate_launcher(context, task, master)
        for returned in launcher.launch([one.job.origin.overrides for one in planned.values()], 0):
            result_of(returned)


def launch(
    context: HydraContext, master: DictConfig, jobs: Sequence[Sequence[str]]
) -> list[JobReturn]:
    """Our launcher under another sweeper, which may call it many times, with a few jobs each."""
    planner = Planner(context, master)
    read = planner.read(jobs)

    from runner.training.plan import Services

    services = Services()
    processes = services.processes
    command = ["-m", *flags_of(context), *master.hydra.overrides.task._iter_ex(resolve=False)]
    with processes.together():
        checked = planner.check(read, services)
    with held(planner.folder, processes):
        with processes.together():
            manifest = processes.lead(lambda: earlier_manifest(planner.folder))
            planned = lay_out(planner, distinct(checked), manifest, command, whole=False)
        warn_once(list(planned.values()))
        _arrange_and_execute(context, planner, planned, manifest, services)
    scores = processes.lead(
        lambda: {one.identity: score(one.job, previous_run(one.job)) for one in planned.values()}
    )
    return [
        JobReturn(overrides, status=JobStatus.COMPLETED, _return_value=scores.get(one.identity))
        for overrides, one in zip(jobs, checked, strict=True)
    ]


def _arrange_and_execute(
    context: HydraContext,
    planner: Planner,
    planned: Mapping[int, Planned],
    manifest: Manifest,
    services: "Services",
) -> None:
    import torch

    from runner.sweep.execute import execute
    from runner.sweep.units import Arranger

    with services.processes.together():
        arranger = Arranger(planned, services, planner.solitary)
        # Runs that an earlier command arranged stay as they were.
        first = not manifest.units
        units = arranger.units(manifest.unarranged(planned))
        manifest.units += units
        manifest.solitary = bool(planner.solitary)
        if first:
            manifest.workers = arranger.workers(units)
            if manifest.workers > 1:
                manifest.threads = max(1, torch.get_num_threads() // manifest.workers)
        for line in arranger.describe(units, manifest.workers):
            console.say(f"  {line}")
        services.processes.lead(lambda: manifest.write(planner.folder))
    jobs = {number: one.job for number, one in planned.items()}
    execute(jobs, manifest, services, context, {n: one.config for n, one in planned.items()})
