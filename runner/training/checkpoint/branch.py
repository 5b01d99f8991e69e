"""Starting a run from another's checkpoint."""

import hashlib
import json
import math
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from runner.base.errors import ConfigError
from runner.base.files import display_path
from runner.config.job import Job
from runner.config.key_roles import Role, keys_with
from runner.config.same_experiment import experiment_of, list_changes, within
from runner.store.history import read_history
from runner.store.migrate.configs import stable_keys
from runner.store.run_folder import CHECKPOINTS, is_run, require_same_data, stored_job
from runner.store.summary import read_summary
from runner.training.checkpoint import files

# Besides the keys with the role BRANCH, a branch may change these.
_GROUP_SETTING = re.compile(r"param_groups\.[^.]+\.(lr|weight_decay|(scheduler|optimizer)\..*)")


@dataclass(frozen=True)
class Parent:
    folder: Path
    checkpoint: Path
    step: int
    # Equal for parents that differ only in their seed, whose branches are then compared as one.
    lineage: str
    warnings: list[str]

    def record(self) -> dict[str, Any]:
        return {"folder": str(self.folder), "step": self.step, "lineage": self.lineage}


def find_parent(job: Job, continues: bool = True) -> Parent:
    """Find and check the checkpoint that `branch_from` names.

    The range test passes `continues=False`: it takes only the state, so lengths do not matter.
    """
    given = job.branch_from
    assert given is not None
    folder, step, checkpoint = _locate(given)
    if folder.resolve() == job.folder.resolve():
        raise ConfigError(f"branch_from={given} is this run's own folder.", "Use a new folder.")
    summary = read_summary(folder)
    theirs, schedules = experiment_of(stored_job(folder, summary)), job.schedules()
    changes = theirs.changes(experiment_of(job))
    if refused := {
        key: change
        for key, change in changes.items()
        if key.endswith("optimizer._target_")
        or not (within(key, keys_with(Role.BRANCH)) or _GROUP_SETTING.fullmatch(key))
    }:
        raise ConfigError(
            f"branch_from={given} cannot go on with these changed:\n{list_changes(refused)}",
            "Give them the parent's values. A branch changes the schedule, the rate or the length.",
        )
    require_same_data(job, summary, folder)
    if continues and step >= job.updates:
        raise ConfigError(
            f"branch_from={given} is at step {step:,}, and this run ends at {job.updates:,}.",
            f"The length counts from step 1: raise it (trainer.max_steps={step + -(-step // 4)}).",
        )
    last = next(islice(read_history(folder), step - 1, None), None)
    if last is None:
        raise ConfigError(
            f"branch_from={given} is at step {step:,}, but its metrics.jsonl ends before that.",
            "Use an earlier checkpoint.",
        )
    warnings = []
    ours = schedules.main(step - 1)
    known = not schedules.depends_on_training and last.get("lr") is not None
    if known and not math.isclose(ours, last["lr"], rel_tol=1e-9):
        warnings.append(
            f"The rate jumps at the branch: step {step:,} used {last['lr']:.4g}, where this "
            f"schedule has {ours:.4g}. A schedule counts from step 1, not from the branch."
        )
    keys = {key: value for key, value in stable_keys(theirs.resolved).items() if key != "seed"}
    keys["branch_from"] = summary.parent["lineage"] if summary.parent else ""
    lineage = hashlib.sha256(json.dumps([keys, step], sort_keys=True).encode()).hexdigest()[:12]
    return Parent(folder, checkpoint, step, lineage, warnings)


def _locate(given: str) -> tuple[Path, int, Path]:
    path = Path(given).expanduser().absolute()
    folder = path.parent.parent if path.parent.name == CHECKPOINTS else path
    if not is_run(folder):
        raise ConfigError(
            f"branch_from={given} is neither a run's folder nor a checkpoint in one.",
            f"Name one like outputs/RUN or outputs/RUN/{CHECKPOINTS}/step_1000.pt.",
        )
    saved = files.saved_steps(folder)
    wanted = [step for step, file in saved.items() if path in (folder, file)]
    if not wanted:
        names = ", ".join(file.name for file in saved.values()) or "none"
        raise ConfigError(
            f"branch_from={given} names no checkpoint. {display_path(folder)} has: {names}.",
            "trainer.keep_checkpoints keeps the points that you will want to branch from.",
        )
    return folder, wanted[-1], saved[wanted[-1]]
