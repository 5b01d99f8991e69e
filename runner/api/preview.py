"""`python -m runner preview key=value ...`: draw a sweep's schedules, and train nothing."""

from collections.abc import Sequence
from dataclasses import replace

from runner.base import console
from runner.base.files import display_path
from runner.config.job import Job
from runner.config.same_experiment import experiment_of, within
from runner.hydra_app.command_line import CommandLine
from runner.hydra_app.config_loader import hydra_context
from runner.hydra_app.sweep_composer import SweepComposer
from runner.store.overwrite_guard import require_safe_to_write
from runner.sweep.job_checks import distinct, named, overview, warn_once

_RUNS_LISTED = 40


def preview(words: list[str]) -> int:
    request = CommandLine(words)
    composer = SweepComposer(hydra_context(request.loader, None), request.config)
    folder = composer.folder
    if "hydra.sweep.dir" not in request.keys:
        folder = folder.with_name(folder.name.removesuffix("_sweep") + "_preview")
    require_safe_to_write(folder, "preview")
    read = composer.read(request.expanded())

    from runner.report.preview import Sketch, draw, in_terminal
    from runner.training.shared_services import Services
    from runner.training.startup_message import durations

    services = Services()
    jobs = named(distinct(composer.check(read, services, strict=True, here=False)))
    sketches = []
    for job in _one_for_each_curve(jobs):
        schedule, name = job.schedules().main, job.name or ""
        if schedule.shape.left_to_optimizer:
            console.say(f"{name}: {schedule.end:,} updates")
            console.say("  This curve depends on training: Adafactor chooses each rate.\n")
            continue
        sketches.append(sketch := Sketch.of(name, schedule))
        console.say(f"{name}: {sketch.length:,} updates, peak {schedule.peak:g}")
        console.say(f"  {durations(job, schedule, services.data(job))}")
        if sketch.depends_on_training:
            console.say(
                "  This curve depends on training. It is drawn as if it never cut the rate."
            )
        console.say(in_terminal(sketch) + "\n")
    if len(jobs) > 1:
        for number, job in enumerate(jobs[:_RUNS_LISTED]):
            console.say(f"{number:>4}  {job.name}")
        if len(jobs) > _RUNS_LISTED:
            console.say(f"      and {len(jobs) - _RUNS_LISTED:,} more")
    warn_once(jobs)
    console.say(f"This would take {overview(jobs, len(read))}.")
    if sketches:
        draw(sketches, path := folder / "preview.png")
        console.say(f"Picture: {display_path(path)}")
    return 0


def _one_for_each_curve(jobs: Sequence[Job]) -> list[Job]:
    """Seeds share a curve, and rates only scale it: show the first of each."""
    first: dict[str, Job] = {}
    for job in jobs:
        shape = {k: v for k, v in experiment_of(job).resolved.items() if within(k, ["scheduler"])}
        first.setdefault(f"{shape} {job.updates}", replace(job, name=None))
    return named(list(first.values()))
