"""The range test: the usual loop, under a rate that rises exponentially, saving nothing."""

import math
from contextlib import closing
from dataclasses import replace

from runner.config.job import Job
from runner.config.scheduling import read_scheduling
from runner.metrics import Smoother
from runner.records.history import Row
from runner.records.progress import Progress
from runner.records.recorder import Recorder
from runner.schedules.bundle import Schedules
from runner.schedules.schedule import Schedule, SharedKeys
from runner.training.assembly import assemble
from runner.training.eager import EagerEngine, Learner
from runner.training.feed import Feed
from runner.training.loop import advance
from runner.training.plan import Services, plan_run
from runner.training.run import Run


def range_test(job: Job, start: float, end: float, steps: int) -> tuple[list[float], list[float]]:
    """Each update's rate and loss, until the loss blows up."""
    constant = read_scheduling("scheduler", {"_target_": "runner.schedules.constant"})
    settings = replace(
        job.settings,
        scheduler=constant,
        lr_scale=1,
        param_groups={n: replace(g, scheduler=None) for n, g in job.settings.param_groups.items()},
        trainer=replace(job.settings.trainer, max_steps=steps),
    )
    job, services = replace(job, settings=settings), Services()
    plan, processes = plan_run(job, services), services.processes
    rising = Schedule(
        lambda span: lambda t: start * math.pow(end / start, t / (steps - 1)),
        SharedKeys(),
        peak=end,
        total_steps=steps,
        steps_per_epoch=plan.timeline.steps_per_epoch,
    )
    peak = settings.lr or 1.0
    groups = {name: (rising, g.peak(peak) / peak) for name, g in settings.param_groups.items()}
    plan = replace(plan, schedules=Schedules(rising, groups), data=replace(plan.data, val=None))

    run = Run(plan, Recorder(job, None, writes=False), processes, brief=True)
    engine = EagerEngine(
        [
            Learner(
                assemble(settings, plan.data, plan.placement), settings, plan.placement, processes
            )
        ]
    )
    engine.lag = 1
    rates: list[float] = []
    losses: list[float] = []
    smoother = Smoother()
    with plan.placement.configured(), closing(Progress(plan.timeline, 0, steps, True)) as progress:

        def note(row: Row) -> None:
            progress.show(row)
            rates.append(row["lr"])
            losses.append(row["train/cur_loss"])
            smoother.add(losses[-1])

        advance([run], engine, Feed(plan, processes), steps, note, lambda: smoother.blown_up)
    return rates, losses
