"""Which runs are ranked together, which of them make one entry, and what each is called."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from runner.config.compare_checks import BUDGET
from runner.config.key_roles import Role, keys_with
from runner.config.same_experiment import Experiment, experiment_of, within
from runner.config.sections import CompareKeys
from runner.store.results import FinishedRun, Result, ours

R = TypeVar("R", bound=FinishedRun)

_SAME_PROBLEM = keys_with(Role.PROBLEM)
_PARTS = ("scheduler", "optimizer", "model", "data", "task")


def setting_keys(keys: CompareKeys) -> tuple[str, ...]:
    if keys.by is not None:
        return keys.by
    tunes_length = set(keys.tune) & set(keys_with(Role.LENGTH))
    return _SAME_PROBLEM if tunes_length else (*_SAME_PROBLEM, BUDGET)


def with_formulas(run: R, keys: CompareKeys) -> R:
    """A key like `model.seed=${seed}` follows the seed, and does not make another entry."""
    if not isinstance(run, Result):
        return run
    free, experiment = ("seed", *keys.tune), run.experiment
    following = {
        key: formula
        for key, formula in run.job.origin.formulas.items()
        if key in experiment.resolved and not within(key, (*free, "branch_from"))
        if any(within(name, free) for name in re.findall(r"\$\{([\w.]+)\}", formula))
    }
    views = (experiment.spelled | following, experiment.resolved | following)
    return replace(run, experiment=Experiment(*views))


def into_rankings(runs: Sequence[FinishedRun], keys: CompareKeys) -> list[list[FinishedRun]]:
    by = setting_keys(keys)
    groups: dict[str, dict[int, list[FinishedRun]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        budget = _budget(run) if BUDGET in by else 0
        groups[problem(run, keys)][budget].append(run)
    return [budgets[budget] for budgets in groups.values() for budget in sorted(budgets)]


def _budget(run: FinishedRun) -> int:
    return (isinstance(run, Result) and run.summary.planned_examples) or 0


def problem(run: FinishedRun, keys: CompareKeys) -> str:
    """A run's setting, apart from its budget."""
    if run.setting is not None:
        return _text(run.setting)
    by, values = setting_keys(keys), run.experiment.resolved
    return _text({k: v for k, v in values.items() if within(k, by) and not within(k, keys.tune)})


def into_entries(runs: Sequence[FinishedRun], keys: CompareKeys) -> list[list[FinishedRun]]:
    """Runs that differ only in the seed and the tuned keys.

    Either spelling may match: `warmup=5%` is `warmup=72`, and it is also `warmup=5%`
    under another tuned batch size.
    """
    entries: list[tuple[set[str], list[FinishedRun]]] = []
    for run in runs:
        free = ("seed", *keys.tune)
        marks = {
            "resolved" + text_without(run.experiment.resolved, free),
            "spelled" + text_without(run.experiment.spelled, free),
        }
        matching = [entry for entry in entries if not marks.isdisjoint(entry[0])]
        if not matching:
            entries.append((marks, [run]))
            continue
        (known, members), *others = matching
        for other in others:
            entries.remove(other)
            known.update(other[0])
            members.extend(other[1])
        known.update(marks)
        members.append(run)
    return [group for _, group in entries]


def into_candidates(runs: Sequence[FinishedRun], keys: CompareKeys) -> list[list[FinishedRun]]:
    groups: dict[str, list[FinishedRun]] = defaultdict(list)
    for run in runs:
        values = run.experiment.resolved
        groups[_text({k: v for k, v in values.items() if within(k, keys.tune)})].append(run)
    return list(groups.values())


class FailedRuns:
    """Runs that ended without a score, found by the candidate that they would have joined."""

    def __init__(self, runs: Sequence[FinishedRun], keys: CompareKeys) -> None:
        self._runs, self._keys = runs, keys
        self._seeds = cache(self._by_candidate)

    def seeds_of(self, candidate: Sequence[FinishedRun]) -> set[int]:
        """Its seeds that failed, unless another run of the same seed finished."""
        sizes = next(((r.job.examples, r.job.tokens) for r in ours(candidate[:1])), (None, None))
        lost = self._seeds(*sizes).get(_but_seed(candidate[0]), set())
        return lost - {run.seed for run in candidate}

    def _by_candidate(self, examples: int | None, tokens: int | None) -> dict[str, set[int]]:
        seeds = defaultdict(set)
        for run in self._runs:
            if isinstance(run, Result) and run.job.examples is None:
                # It failed before its data was counted.
                job = run.job.sized(examples, tokens)
                run = replace(run, experiment=experiment_of(job))
            seeds[_but_seed(with_formulas(run, self._keys))].add(run.seed)
        return seeds


def _but_seed(run: FinishedRun) -> str:
    return text_without(run.experiment.resolved, ["seed"])


def label_entries(rankings: Sequence[Sequence[FinishedRun]], keys: CompareKeys) -> list[list[str]]:
    """Given a run of each entry, name it by what sets it apart, alike in every ranking."""
    varying: set[tuple[str, str]] = set()
    for runs in rankings:
        varying |= _varying(runs, ("seed", *keys.tune))
    labels = []
    for runs in rankings:
        names = [_label(run, varying) or run.option("scheduler") for run in runs]
        repeats = [names[:index].count(name) for index, name in enumerate(names)]
        labels.append([f"{n} ({r + 1})" if r else n for n, r in zip(names, repeats, strict=True)])
    return labels


def describe_settings(runs: Sequence[FinishedRun], keys: CompareKeys) -> list[dict[str, Any]]:
    """Given a run of each ranking, what its runs have in common."""
    by = setting_keys(keys)
    varying = _varying(ours(runs), keys.tune)
    settings: list[dict[str, Any]] = []
    for run in runs:
        if not isinstance(run, Result):
            settings.append(dict(run.setting or {}))
            continue
        setting: dict[str, Any] = {part: run.option(part) for part in _PARTS if part in by}
        for key, value in run.experiment.spelled.items():
            asked = keys.by is not None and key in by
            if asked or (within(key, by) and (_owner(run, key), key) in varying):
                setting[key] = value
        if BUDGET in by:
            setting[BUDGET] = run.summary.planned_examples
        settings.append(setting)
    return settings


def subject(every: Sequence[FinishedRun]) -> dict[str, list[Any]]:
    """The models, data, optimizers and budgets that these runs have, each once. Empty if
    another trainer made some."""
    if len(runs := ours(every)) < len(every):
        return {}

    def named(run: FinishedRun, part: str) -> str:
        keys = [
            f"{key.partition('.')[2]}={value}"
            for key, value in run.experiment.spelled.items()
            if within(key, [part]) and not key.endswith("._target_") and value != "null"
        ]
        return f"{run.option(part)} ({', '.join(keys)})" if keys else run.option(part)

    facts: dict[str, list[Any]] = {
        "model": [named(run, "model") for run in runs],
        "data": [named(run, "data") for run in runs],
        "optimizer": [run.option("optimizer") for run in runs],
        "updates": [run.summary.planned_steps for run in runs],
        "examples_per_update": [run.job.timeline.examples_per_update for run in runs],
    }
    return {name: list(dict.fromkeys(filter(None, found))) for name, found in facts.items()}


def _varying(runs: Sequence[FinishedRun], ignored: Iterable[str]) -> set[tuple[str, str]]:
    """(option, key) for each key that differs among the runs that have that option.

    ("", part) stands for the choice of option itself.
    """
    found = {("", part) for part in _PARTS if len({run.option(part) for run in runs}) > 1}
    for key in {key for run in runs for key in run.experiment.resolved}:
        if within(key, ignored):
            continue
        owners: dict[str, list[FinishedRun]] = defaultdict(list)
        for run in runs:
            owners[_owner(run, key)].append(run)
        for owner, owned in owners.items():
            # Both must differ: a warmup of 5% is more steps at a smaller batch size.
            spelled = {run.experiment.spelled.get(key) for run in owned}
            if len(spelled) > 1 and len({run.experiment.resolved.get(key) for run in owned}) > 1:
                found.add((owner, key))
    return found


def _owner(run: FinishedRun, key: str) -> str:
    part = key.partition(".")[0]
    return run.option(part) if part in _PARTS else ""


def _label(run: FinishedRun, varying: set[tuple[str, str]]) -> str:
    shown = {k: v for k, v in run.experiment.spelled.items() if (_owner(run, k), k) in varying}
    words = []
    for part in _PARTS:
        own = [f"{k.partition('.')[2]}={shown.pop(k)}" for k in list(shown) if within(k, [part])]
        if own or ("", part) in varying:
            words += [run.option(part), *own]
    for key, value in shown.items():
        name = key.removeprefix("trainer.").removeprefix("callbacks.").removeprefix("param_groups.")
        added = name.removesuffix("._target_")
        words.append(f"{name}={value}" if added == name else f"+{added}")
    return " ".join(filter(None, words))


def text_without(values: Mapping[str, str], ignored: Sequence[str]) -> str:
    """A text that is equal for two runs' values if they differ only in these keys."""
    return _text({key: value for key, value in values.items() if not within(key, ignored)})


def _text(values: Mapping[str, str]) -> str:
    return json.dumps(values, sort_keys=True)
