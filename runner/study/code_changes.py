"""Keeping a study from mixing the scores of the user's code before and after an edit."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from runner.base import console
from runner.base.code_fingerprint import changed_files, is_source
from runner.base.errors import ConfigError, show
from runner.base.files import display_path
from runner.config.compare_checks import sign_of
from runner.store.run_folder import STUDY_PLAN
from runner.study.backends.base import Backend
from runner.study.store import LoggedRun, Plan, read_plan

# The subfolder in which finished runs are trained again.
_CHECKS = "checks"
_START_ANEW = "Put the old code back, or start a study in another folder, without study.reuse."


def check_code(backend: Backend, plan: Plan, logged: Sequence[LoggedRun]) -> None:
    """Record the code's fingerprint in the plan, once the finished runs are known to fit it."""
    folder, now = backend.space.folder, backend.fingerprint()
    earlier = backend.on_rank_zero(
        lambda: read_plan(folder) if (folder / STUDY_PLAN).exists() else None
    )
    before = earlier.code if earlier else {}
    same_study = earlier is not None and plan.asks_the_same_as(earlier)
    plan.code = now
    if same_study and before:
        # A named file that the earlier plan does not list is one that the command writes.
        plan.code = {n: d for n, d in now.items() if n in before or is_source(n) or n[0] == "<"}
    changed = changed_files(before, now)
    stale = backend.on_rank_zero(lambda: backend.changed_since_reused)
    runs = [run for run in plan.reused if run.trial in stale]
    names = {name for run in runs for name in stale[run.trial]}
    if changed:
        runs += [run for run in (*logged, *plan.reused) if run.status in ("completed", "diverged")]
        names.update(changed)
    if runs:
        mending = any(run.status == "failed" for run in logged)
        _require_same_scores(backend, runs, sorted(names), mending)
    if changed or not same_study:
        backend.move_unfinished_aside()


def _require_same_scores(
    backend: Backend, runs: Sequence[LoggedRun], names: Sequence[str], mending: bool
) -> None:
    space, policy = backend.space, backend.space.keys.on_code_change
    problem = f"Your code has changed since the study's runs were trained: {', '.join(names)}."
    if policy == "ignore":
        return console.warn(f"{problem} Their scores are kept.")
    # An edit that mends a crash needs no leave, nor does a function that is bound to other values.
    if policy == "stop" and not mending and any(name[0] != "<" for name in names):
        raise ConfigError(
            problem,
            "If that does not change their scores, add study.on_code_change=check: it trains one "
            "run of each entry again, and goes on if the scores are the same.\n"
            f"Otherwise: {_START_ANEW[0].lower()}{_START_ANEW[1:]}",
        )
    console.say(f"{problem} Training one run of each entry again, to check.")
    metric, sign, checks = space.compare.metric, sign_of(space.compare), space.folder / _CHECKS

    def preference(run: LoggedRun) -> tuple[bool, float, float]:
        """Cheap, and at a good rate: a run that learns nothing scores the same with any code."""
        score = run.metrics.get(metric)
        return score is None, run.trial.cost, sign * (score or 0)

    for entry in sorted({run.entry for run in runs}):
        run = min((run for run in runs if run.entry == entry), key=preference)
        run = replace(run, params={**space.fixed, **space.entries[entry].params, **run.params})
        backend.on_rank_zero(partial(shutil.rmtree, checks / str(entry), ignore_errors=True))
        again = backend.train_again(run, checks / str(entry))
        old, new = (
            math.nan if v is None else v
            for v in (run.metrics.get(metric), again.metrics.get(metric))
        )
        if again.status != run.status or (
            run.status == "completed" and not math.isclose(old, new, rel_tol=1e-6)
        ):
            outcome = f"fails: {again.error}" if again.status == "failed" else f"gives {new:.7g}"
            raise ConfigError(
                f"{problem}\nIt is another study: {space.entries[entry].label} at rate "
                f"{show(run.trial.rate)} gave {metric} {old:.7g}, and now {outcome} (in "
                f"{display_path(checks / str(entry))}).",
                f"{_START_ANEW}\nIf your training never repeats exactly, as on many GPUs, and the "
                "edit cannot affect it, add study.on_code_change=ignore.",
            )
    console.say("The scores are the same, so the study goes on.")
