"""A study's runs as a user's command, with each `{key}` filled in."""

import math
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from runner.analysis.answer import Trial
from runner.base import console
from runner.base.errors import ConfigError, show
from runner.base.files import display_path
from runner.config.overrides import filled
from runner.hydra_app.parse_overrides import as_typed
from runner.importers.column_names import matching_names
from runner.importers.find_logs import find_logs
from runner.importers.printed_score import last_printed, tail
from runner.importers.run_log import RunLog
from runner.study.backends.base import Ending
from runner.study.backends.external import FreeKeys
from runner.study.backends.subprocesses import OUTPUT, Commands, Exit
from runner.study.journal import Line
from runner.tabular.parse_numbers import NumberFormat

# So many equal scores, and no unequal one, show that a key has no effect.
_RATES_ALIKE, _SEEDS_ALIKE = 5, 3
_LINES_SHOWN = 12


class CommandTrainer(FreeKeys):
    def __init__(self, words: Sequence[str]) -> None:
        """`words` are the overrides, then `--`, then the command."""
        end = words.index("--")
        overrides, command = words[:end], list(words[end + 1 :])
        super().__init__(overrides)
        self.words, self.command = list(words), command
        example = "python -m runner study scheduler=a,b -- python train.py --lr {lr} --seed {seed}"
        if not command:
            raise ConfigError("There is no command after --.", f"Write it like: {example} ...")
        for key in dict.fromkeys(["lr", "seed", *self._swept, *self._params[0]]):
            if not any(f"{{{key}}}" in word for word in command):
                raise ConfigError(
                    f"The command ignores {key}: it has no {{{key}}}.",
                    f"Pass it on, like --{key} {{{key}}}"
                    + ", or leave that key out." * (key in self._params[0]),
                )
        known = ("lr", "seed", "dir", *self._params[0])
        for word in command:
            if (gap := re.fullmatch(r"(?:[-+\w.]+=)?\{([\w.]+)\}", word)) and gap[1] not in known:
                raise ConfigError(
                    f"The command has {word}, but {gap[1]} has no value.",
                    f"Add {gap[1]}=... before --.",
                )
        if "{" not in command[0] and not shutil.which(command[0]):
            raise ConfigError(
                f"{command[0]} is not a program that can be run.",
                "Give the program and each argument as words of their own: python train.py ...",
            )
        self.typed = as_typed(overrides)
        self._shown_a_failure = False
        self._scores: dict[Trial, float] = {}

    def claim(self) -> None:
        super().claim()
        commands = Commands(self._sweep.workers, self.keys.timeout)
        self._commands = self.enter_context(closing(commands))

    def train(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, Ending]]:
        commands, waiting = self._commands, list(trials)
        running: dict[Path, tuple[Trial, Line]] = {}
        while waiting or running:
            if waiting and commands.idle:
                line = self._begin(trial := waiting.pop(0))
                if not line.finished:
                    assert self.command
                    words = filled(self.command, self._given(line), self.typed)
                    commands.start(words, self.folder / line.folder)
                    running[self.folder / line.folder] = trial, line
                    continue
            else:
                ended = commands.next_exit()
                trial, line = running.pop(ended.folder)
                self._settle(line, ended)
                self._journal.write(line)
            if line.status == "completed":
                self._scores[trial] = line.metrics[self.compare.metric]
            yield from self._told(trial, line)
        self._require_effects()

    def _settle(self, line: Line, ended: Exit) -> None:
        metric, output, metrics = self.compare.metric, tail(ended.folder / OUTPUT), {}
        # An earlier try may have left a log.
        trails = [t for t in find_logs([ended.folder]).logs if t.written >= ended.started]
        for key, name in self._judged().items():
            if (value := _reported(name, trails, output)) is not None:
                metrics[key] = value
        line.score(metrics, metric)
        # A script may well raise once its loss is NaN.
        if line.status == "diverged" or (metric in metrics and not ended.problem):
            return
        line.fail(f"the command {ended.problem or _silence(metric, trails)}.")
        text = f"Run {line.folder} failed: {line.error}"
        if not self._shown_a_failure:
            last = [row[:300] for row in output.strip().splitlines()[-_LINES_SHOWN:]]
            text += "\n  ".join([f"\nThe end of {display_path(ended.folder / OUTPUT)}:", *last])
        console.warn(text)
        self._shown_a_failure = True

    def _require_effects(self) -> None:
        by_rate, by_seed = defaultdict(list), defaultdict(list)
        for (entry, rate, seed), score in self._scores.items():
            by_rate[entry, seed].append(score)
            # A perfect score is the same on every seed.
            by_seed[entry, rate].extend([score] * (score not in (0, 1)))
        for key, groups, enough in (("lr", by_rate, _RATES_ALIKE), ("seed", by_seed, _SEEDS_ALIKE)):
            repeats = sum(len(scores[1:]) for scores in groups.values())
            if repeats >= enough and all(len(set(scores)) < 2 for scores in groups.values()):
                example = next(scores[0] for scores in groups.values() if scores[1:])
                raise ConfigError(
                    f"The command ignores its {key}: another {{{key}}} always gave the very same "
                    f"{self.compare.metric}, such as {show(example)}.",
                    "Have the script use it, or print more digits. Then start in a new folder.",
                )


def _logged(name: str, trails: Sequence[RunLog]) -> list[tuple[RunLog, float]]:
    found = [(t, t.metrics[n]) for t in trails for n in matching_names(name, t.metrics)[:1]]
    return [(t, value) for t, cell in found if (value := NumberFormat().parse(cell)) is not None]


def _reported(name: str, trails: Sequence[RunLog], output: str) -> float | None:
    """What the logs agree on, or else what was printed."""
    values = [value for trail, value in _logged(name, trails) if not trail.partial]
    # One log may hold it in single precision.
    if values and all(math.isclose(value, values[0], rel_tol=1e-5) for value in values[1:]):
        return values[0]
    return last_printed(output, name)


def _silence(metric: str, trails: Sequence[RunLog]) -> str:
    unprinted = f"printed no line like {metric}=0.31"
    if not (logs := [trail for trail, _ in _logged(metric, trails)]):
        names = ", ".join(dict.fromkeys(name for trail in trails for name in trail.metrics))
        return f"gave no score: it {unprinted}, and logged {names or 'nothing that we read'}"
    if logs[0].partial:
        return f"gave no final score: it {unprinted}, and its last checkpoint {logs[0].ending}"
    return f"gave no single score: it {unprinted}, and its {len(logs)} logs disagree"
