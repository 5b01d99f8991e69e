"""`python -m runner study`, and `runner.run_study`."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from runner.analysis.study_result import StudyResult
from runner.api.launch import DRAWING, resume_hint, say_wandb_location
from runner.base import console, ranks
from runner.base.errors import FailFast, Stopped, WriteError
from runner.base.idle_imports import import_when_idle
from runner.hydra_app.command_line import CommandLine
from runner.hydra_app.secrets import hide_words
from runner.report.write_report import log_to_wandb, print_verdict, publish
from runner.store.run_folder import STUDY
from runner.study.backends import backend_for
from runner.study.backends.base import Backend, TrainFunction
from runner.study.driver import run_study
from runner.study.intervals import take_intervals
from runner.study.store import read_result
from runner.study.verdict import read_verdict


def study_command(words: list[str]) -> int:
    """Returns the exit status."""
    kind = backend_for(words := hide_words(words))
    if kind.built_in and CommandLine(take_intervals(words, "optimizer.lr")[0]).show():
        return 0
    backend = kind(words)
    try:
        result = _run_and_report(backend)
    except (Stopped, FailFast, WriteError) as ending:
        console.say(f"The study is not finished. {resume_hint(backend.space.folder)}")
        if isinstance(ending, FailFast):
            return 1
        raise
    statuses = {point["status"] for point in result["points"] if point["stage"] != "reused"}
    if "failed" in statuses:
        console.say(f"Not every run finished. {resume_hint(backend.space.folder)}")
    return 0 if "completed" in statuses and "failed" not in statuses else 1


def study_call(words: Sequence[str], train: TrainFunction | None) -> StudyResult:
    kind = backend_for(words := hide_words(words), train)
    with ExitStack() as stack:
        if kind.built_in:
            from runner.api.preserve_global_state import preserve_global_state

            stack.enter_context(preserve_global_state())
        backend = kind(words, train)
        with suppress(FailFast):
            _run_and_report(backend)
    return read_result(backend.space.folder)


def _run_and_report(backend: Backend) -> StudyResult:
    folder = backend.space.folder
    import_when_idle(*(DRAWING if backend.space.keys.report else ()))
    try:
        result = run_study(backend)
    except (Stopped, KeyboardInterrupt):
        if not ranks.rank() and (folder / STUDY).exists():
            # Whoever called says how to go on.
            verdict = read_verdict(folder)
            so_far = [replace(ranking, follow_up=None) for ranking in verdict.rankings]
            print_verdict(replace(verdict, rankings=so_far))
        raise
    if not ranks.rank():
        verdict = read_verdict(folder)
        images = publish(verdict, folder, backend.space.keys.report)
        if group := backend.wandb_group():
            say_wandb_location(folder, log_to_wandb(verdict, images, folder, *group))
    return result
