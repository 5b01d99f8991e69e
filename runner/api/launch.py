"""Carrying out a run or a sweep, and saying how it ended."""

import shlex
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.base import console, ranks
from runner.base.errors import ConfigError, FailFast, RunnerError, Stopped, WriteError
from runner.base.files import display_path
from runner.base.garbage_collection import importing
from runner.base.idle_imports import import_when_idle
from runner.base.metrics import describe
from runner.config.job import Job
from runner.config.overrides import command
from runner.config.sections import CompareKeys, SweepKeys
from runner.hydra_app.command_line import CommandLine
from runner.store.code_changes import UserCode
from runner.store.overwrite_guard import require_safe_to_write
from runner.store.results import collect, ours
from runner.store.run_folder import CURVES, STUDY_PLAN, is_run, previous_run, removed_if_empty
from runner.store.summary import Summary
from runner.store.sweep_manifest import wandb_group_of
from runner.tracking.wandb_logger import wandb_location

# What the report's figures load.
DRAWING = (
    "runner.report.page",
    *(f"matplotlib.backends.backend_{kind}" for kind in ("pdf", "svg")),
    "fontTools.subset",
)


def launch(words: list[str]) -> int:
    """`python -m runner [-m] key=value ...`, and Hydra's flags that only show something."""
    request = CommandLine(words)
    if request.show():
        return 0
    for key in sorted(key for key in request.keys if key.startswith("study.")):
        console.warn(f"{key} has no effect: it is for `python -m runner study`.")
    return launch_sweep(request) if request.sweeps else launch_run(request)


def launch_run(request: CommandLine) -> int:
    job = request.job()
    if ranks.world_size() == 1:
        previous_run(job)
    with removed_if_empty(job.folder):
        return int(request.run(job, run_alone))


def launch_sweep(request: CommandLine) -> int:
    folder, keys = request.sweep_folder(), request.section(CompareKeys, "compare")
    report = request.section(SweepKeys, "sweep").report
    if (folder / STUDY_PLAN).exists():
        raise ConfigError(f"{display_path(folder)} holds a study.", "Use another hydra.sweep.dir.")
    require_safe_to_write(folder, "sweep")
    with removed_if_empty(folder):
        return conclude_sweep(request.sweep, folder, keys, report)


def run_alone(job: Job) -> int:
    # Under torchrun, only rank 0 may look.
    summary = previous_run(job) if ranks.world_size() == 1 else None
    repeated = summary and summary.finished
    if summary and repeated:
        UserCode().require_unchanged([(job, summary)])
        console.say(
            f"{display_path(job.folder)} holds this run already; there is nothing to train."
        )
    else:
        with importing():
            from runner.training.shared_services import Services
            from runner.training.train import train

        services = Services()
        try:
            (summary,) = train([job], services)
        except WriteError as error:
            fix = resume_hint(job.folder) if is_run(job.folder) else ""
            raise WriteError(str(error), fix) from None
        if not (summary and summary.finished):
            if summary:
                console.say(f"Interrupted after step {summary.steps:,}. {resume_hint(job.folder)}")
            raise Stopped(services.stop.signal or signal.SIGINT)
    if ranks.rank():
        return 0
    if not repeated or not (job.folder / CURVES).exists():
        from runner.report.training_curves import draw_run

        draw_run(job.folder, job.option(job.scheduler.part))
    _print_result(job.folder, summary)
    return 0 if summary.status == "completed" else 1


def _print_result(folder: Path, summary: Summary) -> None:
    if summary.status == "diverged":
        console.say(f"Diverged: {summary.error}.")
        console.say(
            "Try a lower optimizer.lr, a longer scheduler.warmup or trainer.clip_grad_norm=1."
        )
    else:
        seconds = summary.timing["seconds"]
        console.say(f"Completed {console.count(summary.steps, 'update')} in {seconds:,.1f} s.")
        if summary.steps < (summary.planned_steps or 0):
            console.say(f"Stopped early, before its {summary.planned_steps:,}.")
        if summary.selected_step:
            console.say(f"Its best evaluation was after update {summary.selected_step:,}:")
        for split in ("train", "val", "test"):
            names = [name for name in summary.metrics if name.startswith(f"{split}/")]
            names = [n for n in names if "/cur_" not in n and n != "train/grad_norm"]
            if names:
                console.say(f"  {describe(summary.metrics, *names)}")
    console.say(f"Folder: {display_path(folder)}")
    say_wandb_location(folder, summary.wandb)


def say_wandb_location(folder: Path, record: dict[str, Any] | None) -> None:
    if place := wandb_location(folder, record):
        console.say(f"wandb:  {place}")


def conclude_sweep(sweep: Callable[[], None], folder: Path, keys: CompareKeys, report: bool) -> int:
    """Run a sweep, then compare whatever it finished, however it ended."""
    ending: BaseException | None = None
    import_when_idle("runner.analysis.ranking", "runner.report.write_report", "scipy.special")
    import_when_idle(*(DRAWING if report else ()))
    try:
        sweep()
    except FailFast:
        console.say("The sweep ends here: sweep.fail_fast is set.")
    except ConfigError:
        raise
    except (Exception, Stopped) as error:
        ending = error
    if ranks.rank():
        if ending:
            raise ending
        return 0

    from runner.analysis.ranking import compare
    from runner.report.write_report import log_to_wandb, publish

    found = collect([folder])
    statuses = {run.status for run in found.runs} | {run.status for run in found.excluded}
    if statuses <= {"skipped"}:
        raise ending or ConfigError("The sweep has no jobs.", "Check what its glob() matches.")
    try:
        verdict = compare(found, keys)
        images = publish(verdict, folder, report)
        record = None
        if verdict.rankings and not isinstance(ending, Stopped):
            logger = ours(found.runs)[0].job.logger
            record = log_to_wandb(verdict, images, folder, logger, wandb_group_of(folder))
        say_wandb_location(folder, record)
    except RunnerError as error:
        ending = ending or error
    unfinished = statuses - {"completed", "diverged", "duplicate", "skipped"}
    if unfinished:
        console.say(f"Not every run finished. {resume_hint(folder)}")
    if ending:
        raise ending
    return 0 if "completed" in statuses and not unfinished else 1


def resume_hint(folder: Path) -> str:
    if ranks.world_size() > 1:
        words = shlex.join(["-m", "runner", "resume", display_path(folder)])
        return f"To go on, give torchrun the same options and:\n  {words}"
    return f"To go on:\n  {command(['resume', display_path(folder)])}"
