"""compare.forecast: a study's forecast, made from runs that have finished already."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import le
from pathlib import Path
from typing import Any

from runner.analysis.forecast.forecast import require_few_enough
from runner.analysis.grouping import setting_keys, subject
from runner.analysis.observations import Observation
from runner.analysis.ranking import compare
from runner.analysis.study_model.question import Question
from runner.analysis.study_model.target import Target, counts_training
from runner.analysis.study_result import task_label
from runner.analysis.verdict import Ranking, Verdict
from runner.base.errors import ConfigError, show, suggest
from runner.base.files import display_path
from runner.config.compare_checks import BUDGET
from runner.config.key_roles import Role, keys_with
from runner.config.same_experiment import flatten, within
from runner.config.sections import CompareKeys, StudyKeys, SweepKeys
from runner.importers.column_names import BATCH, matching_names, names_ending_in
from runner.report.formatting import listing
from runner.store.results import FinishedRun, Found, Result
from runner.study.forecast_result import forecast_result
from runner.study.space import EntrySpec, Space, TaskSpec
from runner.study.verdict import ranking_of

_EXAMPLE = "Write it like 'compare.forecast={steps:200000}', with the value of the run to forecast."
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
# The time to fit the model grows as the cube of this.
_MOST_RUNS = 1500

# A run's values of the forecast's keys, in their order.
_Sizes = tuple[float, ...]


def read_targets(value: Any) -> dict[str, float]:
    """The value of compare.forecast. The length comes first."""
    pairs = list(flatten(value)) if isinstance(value, dict) else []
    numbers = {key: number for key, own in pairs if (number := _number(own))}
    if not pairs or len(numbers) < len(pairs):
        raise ConfigError(f"compare.forecast={show(value)} is not a key with a number.", _EXAMPLE)
    if len(set(map(counts_training, numbers))) < len(numbers):
        raise ConfigError(
            f"compare.forecast holds {listing(list(numbers))}, and takes one length and one size.",
            "Keep one of each. A length is known by a word in its name, such as steps or tokens.",
        )
    return dict(sorted(numbers.items(), key=lambda pair: not counts_training(pair[0])))


def forecast_of_runs(found: Found, keys: CompareKeys, wanted: Mapping[str, float]) -> Verdict:
    """The runs are grouped as for any comparison. Rankings that differ only in size are joined."""
    if set(keys.tune) - set(CompareKeys.tune):
        raise ConfigError(
            f"compare.forecast follows only the rate, and compare.tune={show(keys.tune)}.",
            "Leave compare.tune out, and each of those keys' values is an entry.",
        )
    columns = [_alike([_size(run, key) for run in found.runs]) for key in wanted]
    sizes = {str(run.folder): tuple(own) for run, *own in zip(found.runs, *columns, strict=True)}
    apart = [BUDGET if within(key, keys_with(Role.LENGTH)) else key for key in wanted]
    if isinstance(found.runs[0], Result) and not all(within(k, setting_keys(keys)) for k in apart):
        keys = replace(keys, by=(*setting_keys(keys), *apart))
    verdict, series = compare(found, keys), defaultdict(list)
    for ranking in verdict.rankings:
        own = {name for key in (*wanted, *apart) for name in matching_names(key, ranking.setting)}
        setting = {name: value for name, value in ranking.setting.items() if name not in own}
        series[json.dumps(setting)].append(ranking)
    for column, key in enumerate(wanted):
        if all(len({sizes[str(r.runs[0].folder)][column] for r in s}) < 2 for s in series.values()):
            raise _one_size(key, [json.loads(setting) for setting in series])
    rankings = [
        _forecast(own, json.loads(setting) if len(series) > 1 else {}, keys, wanted, sizes, found)
        for setting, own in series.items()
    ]
    return replace(verdict, rankings=rankings)


def _one_size(key: str, settings: Sequence[Mapping[str, Any]]) -> ConfigError:
    problem = f"A forecast needs runs at two values of {key} or more that are otherwise alike."
    others = {name: None for s in settings for name in s if s[name] != settings[0].get(name)}
    if not others:
        return ConfigError(problem, "Add runs at another value.")
    fix = "If that is part of how the model grows, add compare.by=[]."
    if names_ending_in(BATCH, others):
        fix = "A forecast holds for one batch size, so it needs runs that share one."
    return ConfigError(f"{problem} These also differ in {listing(list(others))}.", fix)


def _forecast(
    series: Sequence[Ranking],
    setting: dict[str, Any],
    keys: CompareKeys,
    wanted: Mapping[str, float],
    sizes: Mapping[str, _Sizes],
    found: Found,
) -> Ranking:
    first, entries = series[0], {e.label: e for ranking in series for e in ranking.entries}
    runs = [
        (list(entries).index(entry.label), run, sizes[str(run.folder)])
        for ranking in series
        for entry in ranking.entries
        for candidate in entry.candidates
        for run in candidate.runs
        if run.trial.rate
    ]
    batches = {size for each in series for size in each.subject.get("examples_per_update", ())}
    _require_usable(len(entries), len(runs), sorted(batches))
    tuned = _sizes_with_two_rates(runs) or {size for *_, size in runs}
    largest = tuple(max(own) for own in zip(*tuned, strict=True))
    _require_one_at_a_time(list(wanted), largest, tuned)
    count, runs = len(runs), [each for each in runs if all(map(le, each[2], largest))]
    folder = max(runs, key=lambda each: each[2])[1].folder
    longest = next(run for run in found.runs if str(run.folder) == folder)
    targets = _targets(wanted, largest, longest)
    # Runs of one size are declined, and must not stop the other forecasts.
    for target in targets if len(tuned) > 1 else ():
        which = f" of {task_label(setting)}" if setting else ""
        target.require_in_reach(f"Add larger runs{which}, or ask for less.")
    about = first.subject and first.subject | _at_target(longest, targets)
    log = [_placed(*each, targets) for each in runs]
    question = Question([1.0] * len(entries), budget=0, sign=first.sign, targets=targets)
    space = Space(
        [EntrySpec(label, {"scheduler": e.scheduler}, 1.0) for label, e in entries.items()],
        Path(),
        StudyKeys(),
        replace(keys, metric=first.tuned_on),
        SweepKeys(),
        first_seed=0,
        tasks=[TaskSpec(setting, about, targets)],
        tuned=(),
    )
    result = forecast_result(space, question, log, "completed")
    result["warnings"] = list(dict.fromkeys(text for each in series for text in each.warnings))
    if unused := count - len(runs):
        result["warnings"].append(
            f"Larger runs ({unused:,}) are left out, since no two rates have a score at their size."
        )
    return replace(ranking_of(result, Path(), about), built_in=first.built_in)


def _alike(sizes: Sequence[float]) -> list[float]:
    """Each as the largest that is within 2% of it: counts of tokens differ a little by run."""
    same, last = {}, math.inf
    for size in sorted(set(sizes), reverse=True):
        same[size] = last = size if size < 0.98 * last else last
    return [same[size] for size in sizes]


def _sizes_with_two_rates(runs: Sequence[tuple[int, Observation, _Sizes]]) -> set[_Sizes]:
    scored = {(size, run.trial.rate) for _, run, size in runs if run.score is not None}
    return {size for size, rates in Counter(size for size, _ in scored).items() if rates > 1}


def _require_one_at_a_time(keys: Sequence[str], largest: _Sizes, sizes: set[_Sizes]) -> None:
    along = [sum(size[n] == most for size in sizes) for n, most in enumerate(largest)]
    if keys[1:] and len(sizes) > 1 and (largest not in sizes or min(along) < 2):
        raise ConfigError(
            f"To follow both {listing(keys)}, a forecast needs runs at the largest of both, and "
            "runs that are smaller in only one, for each.",
            "If they grow together, name only one. The other is then taken to go on growing too.",
        )


def _require_usable(entries: int, runs: int, batches: Sequence[int]) -> None:
    require_few_enough(entries)
    if not 0 < runs <= _MOST_RUNS:
        raise ConfigError(
            f"A forecast takes 1 to {_MOST_RUNS:,} runs with a learning rate, and has {runs:,}.",
            "Leave some out." if runs else "Name the rate's column with --lr.",
        )
    if batches[1:]:
        raise ConfigError(
            f"These runs have batches of {listing(list(map(str, batches)))} examples, and "
            "a forecast holds for one batch size.",
            "Compare the runs of one batch size.",
        )


def _targets(
    wanted: Mapping[str, float], largest: Sequence[float], longest: FinishedRun
) -> tuple[Target, ...]:
    pairs = zip(wanted.items(), largest, strict=True)
    targets = [Target(key, counts_training(key), value, most) for (key, value), most in pairs]
    for target in targets:
        if target.ratio <= 1:
            raise ConfigError(
                f"compare.forecast asks for {target.key}={target.value:g}, but there are runs at "
                f"{target.largest:g}.",
                "Ask for more than the largest, or compare without a forecast.",
            )
    passes = targets[0].value if "epoch" in targets[0].key.lower() else None
    if isinstance(longest, Result):
        passes = _passes(longest) * (targets[0].ratio if targets[0].is_length else 1)
    return tuple(replace(target, passes=passes) for target in targets)


def _at_target(run: FinishedRun, targets: Sequence[Target]) -> dict[str, list[Any]]:
    """The model, the data and the updates that this run of ours would have there."""
    spelled = run.experiment.spelled | {each.key: f"{each.value:g}" for each in targets}
    own = subject([replace(run, experiment=replace(run.experiment, spelled=spelled))])
    longer = targets[0].ratio if targets[0].is_length else 1
    return {
        "model": own["model"],
        "data": own["data"],
        "updates": [round(own["updates"][0] * longer)],
    }


def _placed(entry: int, run: Observation, sizes: _Sizes, targets: Sequence[Target]) -> Observation:
    shares = {t.is_length: size / t.largest for t, size in zip(targets, sizes, strict=True)}
    trial = run.trial._replace(entry=entry, length=shares.get(True, 1), size=shares.get(False, 1))
    return replace(run, trial=trial, cost=0, stage="reused")


def _size(run: FinishedRun, key: str) -> float:
    if isinstance(run, Result) and within(key, keys_with(Role.LENGTH)):
        return _passes(run) if "epochs" in key else run.job.timeline.total_steps
    values = run.experiment.spelled
    if len(names := matching_names(key, values)) != 1:
        raise ConfigError(
            f"compare.forecast holds {key}, which is not a key of {display_path(run.folder)}.",
            suggest(key, values) or "Use one like trainer.max_steps or model.width.",
        )
    if not (number := _number(values[names[0]])):
        raise ConfigError(
            f"{display_path(run.folder)} has {names[0]}={show(values[names[0]])}, which is not a "
            "positive number.",
            "Write one like 50000, 50k or 1.3B.",
        )
    return number


def _passes(run: Result) -> float:
    return run.job.timeline.total_steps / run.job.timeline.steps_per_epoch


def _number(value: Any) -> float | None:
    if not (match := re.fullmatch(r"(\d*\.?\d+(?:e[-+]?\d+)?) ?([kmbt]?)", show(value).lower())):
        return None
    number = float(match[1]) * _SUFFIXES[match[2]]
    return None if math.isinf(number) else round(number) if number % 1 == 0 else number
