"""The command that turns a sweep into a study, which reuses the sweep's runs."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from runner.base.errors import show
from runner.base.files import display_path
from runner.config.job import Job
from runner.config.overrides import command, key_of, literal, names_launcher
from runner.config.same_experiment import within
from runner.config.sections import CompareKeys
from runner.store.results import FinishedRun, Found, Result, ours


def study_command(entries: Sequence[FinishedRun], found: Found, keys: CompareKeys) -> str | None:
    """`entries` has a run of each. None if our loop cannot train them on new seeds."""
    firsts = ours(entries)
    # A branch must keep its parent's seed.
    if len(firsts) < len(entries) or any(run.job.branch_from for run in firsts):
        return None
    job = firsts[0].job
    project = _project(job)
    folders = [
        literal(str(path) if project else display_path(path))
        for path in found.sources
        if path.is_dir()
    ]
    judged = [
        f"compare.{key}={show(value)}"
        for key, value in vars(keys).items()
        if key != "tune" and value != getattr(CompareKeys, key)
    ]
    reuse = f"study.reuse=[{','.join(folders)}]"
    launcher = [word for words in found.commands[:1] for word in words if names_launcher(word)]
    line = command(["study", *job.origin.flags, *_overrides(firsts), *judged, *launcher, reuse])
    return f"(cd {shlex.quote(project)} && {line})" if project else line


def _overrides(runs: Sequence[Result]) -> list[str]:
    """Those that make an entry of each of these runs."""
    values: dict[str, dict[str, None]] = {}
    for run in runs:
        words = list(run.job.origin.overrides)
        if not any(key_of(word) in ("scheduler", "scheduler._target_") for word in words):
            # With no swept key, a study would bring its own four schedules.
            words.insert(0, f"scheduler={run.option('scheduler')}")
        for word in words:
            if not within(key_of(word), ["seed", "optimizer.lr", "lr_scale", "compare", "study"]):
                values.setdefault(word.partition("=")[0], {})[word] = None
    # Each key once, with all its values.
    return [
        ",".join([first, *(word.partition("=")[2] for word in others)])
        for first, *others in values.values()
    ]


def _project(job: Job) -> str | None:
    """The folder that a job's command must be run from, if it matters and is not this one."""
    folder = job.origin.working_folder
    built_in = all(part.built_in and not part.keys.get("path") for part in job.parts)
    anywhere = built_in and not (job.origin.flags or Path(folder, "conf").is_dir())
    return None if anywhere or not Path(folder).is_dir() or Path(folder).samefile(".") else folder
