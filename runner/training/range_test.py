"""The range test: the usual loop, under a rate that rises exponentially, saving nothing."""

import math
from contextlib import closing
from dataclasses import replace

from runner.base.errors import refusing_exit
from runner.base.metrics import Smoother
from runner.config.job import Job
from runner.data.batch_loader import BatchLoader
from runner.schedules.config import read_scheduler
from runner.schedules.group_schedules import Schedules
from runner.schedules.schedule import Schedule, SharedKeys
from runner.store.history import Row
from runner.tracking.progress import Progress
from runner.tracking.recorder import Recorder
from runner.training.build_parts import Learner
from runner.training.checkpoint.branch import find_parent
from runner.training.checks.job import check_job, sized
from runner.training.devices import place
from runner.training.eager_engine import EagerEngine
from runner.training.loop import advance
from runner.training.run import Run
from runner.training.shared_services import Services


@refusing_exit()
def range_test(job: Job, start: float, end: float, steps: int) -> tuple[list[float], list[float]]:
    """Each update's rate and loss, until the loss blows up."""
    constant = read_scheduler("scheduler", {"_target_": "runner.schedules.constant"})
    services = Services()
    job = sized(job, services)
    job = replace(
        job,
        scheduler=constant,
        lr_scale=1,
        param_groups={n: replace(g, scheduler=None) for n, g in job.param_groups.items()},
        trainer=replace(job.trainer, max_steps=steps, select="last", early_stopping=None, ema=None),
    )
    placement, processes = place(job.trainer, services.gpu), services.processes
    job = check_job(job, services)
    rising = Schedule(
        lambda params: lambda t: start * math.pow(end / start, t / (steps - 1)),
        SharedKeys(),
        peak=end,
        total_steps=steps,
        steps_per_epoch=job.timeline.steps_per_epoch,
    )
    peak = job.lr or 1.0
    groups = {name: (rising, g.peak(peak) / peak) for name, g in job.param_groups.items()}
    run = Run(job, Schedules(rising, groups), Recorder(job, None, writes=False), processes)
    data = services.data(job)
    rates: list[float] = []
    losses: list[float] = []
    smoother = Smoother()
    with placement.configured(), closing(Progress(job.timeline, 0, steps, True)) as progress:
        engine = EagerEngine(Learner(job, data, placement, processes))
        engine.max_block_size = 1
        if job.branch_from:
            path = processes.on_rank_zero(lambda: find_parent(job, continues=False).checkpoint)
            engine.load(0, engine.strategy.read(path)["engine"])
        loader = BatchLoader(
            job, placement.data(replace(data, val=None)), processes.rank, placement.device
        )

        def note(row: Row) -> None:
            progress.show(row)
            rates.append(row["lr"])
            losses.append(row["train/cur_loss"])
            smoother.add(losses[-1])

        advance([run], engine, loader, steps, note, lambda: smoother.blown_up)
    return rates, losses
