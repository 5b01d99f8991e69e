"""What to run after a sweep: one study, which reuses its runs."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from runner.analysis.ranking import Comparison, Ranking
from runner.base.errors import show
from runner.base.files import display_path
from runner.config.experiment import within
from runner.config.job import Job
from runner.config.overrides import command, key_of, literal, names_launcher
from runner.config.sections import CompareKeys
from runner.store.results import ours

_PENDING = ("interrupted", "running", "not started")


@dataclass(frozen=True)
class Advice:
    text: str
    command: str | None = None


def advise(comparison: Comparison) -> Advice | None:
    if any(run.status in _PENDING for run in comparison.found.excluded):
        return Advice("Finish the remaining runs before you add any.")
    if not comparison.rankings:
        return None
    ranking, keys = comparison.rankings[0], comparison.keys
    runs = ours(ranking.runs)
    # A branch must keep its parent's seed.
    if len(runs) < len(ranking.runs) or any(run.job.branch_from for run in runs):
        return None
    job = runs[0].job
    project = _project(job)
    folders = [
        literal(str(path) if project else display_path(path))
        for path in comparison.found.sources
        if path.is_dir()
    ]
    judged = [
        f"compare.{key}={show(value)}"
        for key, value in vars(keys).items()
        if key != "tune" and value != getattr(CompareKeys, key)
    ]
    reuse = f"study.reuse=[{','.join(folders)}]"
    launcher = [w for words in comparison.found.commands[:1] for w in words if names_launcher(w)]
    line = command(["study", *job.origin.flags, *_entries(ranking), *judged, *launcher, reuse])
    which = "of the first ranking " * (len(comparison.rankings) > 1)
    return Advice(
        f"Other rates, or more seeds, may change this. To tune each entry {which}and race them to "
        "an answer, starting from these runs:",
        f"(cd {shlex.quote(project)} && {line})" if project else line,
    )


def _entries(ranking: Ranking) -> list[str]:
    """The overrides that make its entries."""
    values: dict[str, dict[str, None]] = {}
    for entry in sorted(ranking.entries, key=lambda entry: entry.label):
        run = ours((entry.chosen or entry.candidates[0]).runs)[0]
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
