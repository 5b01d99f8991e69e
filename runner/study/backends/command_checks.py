"""Refusing a command that is not given a key, or that does nothing with it."""

import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from runner.analysis.observations import Trial
from runner.base.errors import ConfigError, show
from runner.config.overrides import PLACEHOLDER
from runner.study.space import Space
from runner.study.store import LoggedRun

# For each key: the trial's field, and how many equal scores show that it has no effect.
_EFFECTS = {"lr": ("rate", 5), "seed": ("seed", 3), "length": ("length", 3)}


def keys_in(command: Sequence[str]) -> set[str]:
    return {match["key"] for word in command for match in PLACEHOLDER.finditer(word)}


def check_command(command: Sequence[str], space: Space, seed_given: bool) -> None:
    example = "python -m runner study scheduler=a,b -- python train.py --lr {lr} --seed {seed}"
    if not command:
        raise ConfigError("There is no command after --.", f"Write it like: {example} ...")
    own = [*space.fixed, *space.entries[0].params, *space.entries[0].keys]
    needed = {"lr": None, **dict.fromkeys(own, "that key")}
    if seed_given:
        needed["seed"] = "that key"
    if space.keys.length:
        needed["length"] = "study.length"
    known = {*needed, "seed", "dir"}
    for word in command:
        _check_word(word, known, [{**space.fixed, **entry.params} for entry in space.entries])
    for key, source in needed.items():
        if key not in keys_in(command):
            otherwise = f", or leave {source} out" if source else ""
            raise ConfigError(
                f"The command ignores {key}: it has no {{{key}}}.",
                f"Pass it on, like --{key} {{{key}}}{otherwise}.",
            )


def require_program(command: Sequence[str]) -> None:
    if "{" not in command[0] and not shutil.which(command[0]):
        raise ConfigError(
            f"{command[0]} is not a program that can be run.",
            "Give the program and each argument as words of their own: python train.py ...",
        )


def _check_word(word: str, known: set[str], entries: Sequence[dict[str, Any]]) -> None:
    alone = re.fullmatch(r"(?:[-+\w.]+=)?\{([\w.]+)(\*[-+.\de]+)?\}", word)
    key = "length" if "length" in keys_in([word]) - known else alone and alone[1]
    if key and key not in known:
        fix = "study.length=N, the full length of a run," if key == "length" else f"{key}=..."
        raise ConfigError(
            f"The command has {word}, but {key} has no value.", f"Add {fix} before --."
        )
    for braces in re.finditer(r"\{([\w.]+) *[-+*/] *([-+\w.*/ ]+)\}", word):
        match, names = PLACEHOLDER.fullmatch(braces[0]), known & {*braces.groups()}
        if not names or braces[0][1:-1] in known:
            continue
        if not (match and match["factor"]):
            raise ConfigError(
                f"The command has {braces[0]}.",
                "Only {key*NUMBER} is worked out, such as {lr*0.1}.",
            )
        values = [entry.get(match["key"], "" if match["key"] == "dir" else 1) for entry in entries]
        if any(type(value) not in (int, float) for value in values):
            raise ConfigError(
                f"The command has {match[0]}, but {match['key']} is not a number.",
                "Leave out the factor.",
            )


def require_effects(runs: Sequence[LoggedRun], metric: str, seeded: bool = True) -> None:
    """Refuse a script whose score was the very same whenever only one key differed."""
    scores = {run.trial: score for run in runs if (score := run.metrics.get(metric)) is not None}
    for key, (field, enough) in _EFFECTS.items():
        if key == "seed" and not seeded:
            continue
        groups: dict[object, list[Trial]] = defaultdict(list)
        for trial, score in scores.items():
            # A perfect score is the same on every seed, and at every length.
            if key == "lr" or score not in (0, 1):
                groups[tuple(v for name, v in trial._asdict().items() if name != field)].append(
                    trial
                )
        alike = [trials for trials in groups.values() if trials[1:]]
        if any(scores[trial] != scores[trials[0]] for trials in alike for trial in trials):
            continue
        repeats = sum(len(trials) - 1 for trials in alike)
        if repeats >= enough or (key == "lr" and any(_is_flat(t, scores) for t in alike)):
            fix = "Have the script use it, or print more digits."
            if key == "seed":
                fix += " If it has no use for a seed, leave {seed} out."
            raise ConfigError(
                f"The command ignores its {key}: another {{{key}}} always gave the very same "
                f"{metric}, such as {show(scores[alike[0][0]])}.",
                f"{fix} Then start in a new folder.",
            )


def _is_flat(trials: Sequence[Trial], scores: dict[Trial, float]) -> bool:
    """Three rates over two decades are enough if their score depends on the seed, or on nothing."""
    rates, score = [trial.rate or 0 for trial in trials], scores[trials[0]]
    elsewhere = {other == score for trial, other in scores.items() if trial.seed != trials[0].seed}
    return len(trials) >= 3 and max(rates) >= 100 * min(rates) and len(elsewhere) == 1
