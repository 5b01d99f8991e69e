"""A study's runs as a user's command, with each `{key}` filled in."""

import math
import re
import shutil
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

from runner.analysis.observations import Observation
from runner.base import console
from runner.base.errors import ConfigError, show
from runner.base.files import display_path
from runner.base.secrets import redact, unredact
from runner.config.overrides import filled
from runner.hydra_app.parse_overrides import as_typed
from runner.importers.column_names import matching_names
from runner.importers.find_logs import find_logs
from runner.importers.printed_score import last_printed, tail
from runner.importers.run_log import RunLog
from runner.study.backends.base import TrainFunction
from runner.study.backends.external import ExternalBackend
from runner.study.backends.subprocesses import OUTPUT, Commands, Exit
from runner.study.space import free_space
from runner.study.store import LoggedRun, read_log
from runner.tabular.parse_numbers import NumberFormat

# So many equal scores, and no unequal one, show that a key has no effect.
_RATES_ALIKE, _SEEDS_ALIKE = 5, 3
_LINES_SHOWN = 12


class CommandBackend(ExternalBackend):
    command: list[str]

    @staticmethod
    def accepts(words: Sequence[str], train: TrainFunction | None) -> bool:
        return "--" in words

    def __init__(self, words: Sequence[str], train: TrainFunction | None = None) -> None:
        """`words` are the overrides, then `--`, then the command."""
        super().__init__(words, train)
        end = words.index("--")
        overrides, self.command = words[:end], list(words[end + 1 :])
        self.space, self.typed = free_space(overrides), as_typed(overrides)
        _check_command(self.command, [*self.space.entries[0].params, *self.space.fixed])
        self._shown_a_failure = False

    def open(self) -> None:
        super().open()
        commands = Commands(self.space.sweep.workers, self.space.keys.timeout)
        self._commands = self.enter_context(closing(commands))

    def train(self, runs: Sequence[LoggedRun]) -> Generator[Observation]:
        waiting, running = [run for run in runs if not run.finished], dict[Path, LoggedRun]()
        while waiting or running:
            if waiting and self._commands.idle:
                folder = self._make_folder(run := waiting.pop(0))
                self._commands.start(filled(self.command, self._params(run), self.typed), folder)
                running[folder] = run
            else:
                ended = self._commands.next_exit()
                yield self._observe(running.pop(ended.folder), ended)
        self._require_effects()

    def _observe(self, run: LoggedRun, ended: Exit) -> Observation:
        metric, metrics = self.space.compare.metric, {}
        output = unredact(tail(ended.folder / OUTPUT))
        # An earlier try may have left a log.
        logs = [t for t in find_logs([ended.folder]).logs if t.written >= ended.started]
        for key, name in self._wanted_metrics().items():
            if (value := _reported(name, logs, output)) is not None:
                metrics[key] = value
        # A script may well raise once its loss is NaN.
        if metric in metrics and not (ended.problem and math.isfinite(metrics[metric])):
            return self._scored(run, metrics)
        error = f"the command {ended.problem or _silence(metric, logs)}."
        text = f"Run {run.number} failed: {error}"
        if not self._shown_a_failure:
            last = [redact(row)[:300] for row in output.strip().splitlines()[-_LINES_SHOWN:]]
            text += "\n  ".join([f"\nThe end of {display_path(ended.folder / OUTPUT)}:", *last])
        console.warn(text)
        self._shown_a_failure = True
        return self._failed(run, error)

    def _require_effects(self) -> None:
        """Refuse a script that takes its rate or its seed, and does nothing with it."""
        by_rate, by_seed = defaultdict(list), defaultdict(list)
        for run in read_log(self.space.folder):
            if (score := run.metrics.get(self.space.compare.metric)) is not None:
                by_rate[run.trial._replace(rate=None)].append(score)
                # A perfect score is the same on every seed.
                if score not in (0, 1):
                    by_seed[run.trial._replace(seed=0)].append(score)
        for key, groups, enough in (("lr", by_rate, _RATES_ALIKE), ("seed", by_seed, _SEEDS_ALIKE)):
            repeats = sum(len(scores[1:]) for scores in groups.values())
            if repeats >= enough and all(len(set(scores)) < 2 for scores in groups.values()):
                example = next(scores[0] for scores in groups.values() if scores[1:])
                raise ConfigError(
                    f"The command ignores its {key}: another {{{key}}} always gave the very same "
                    f"{self.space.compare.metric}, such as {show(example)}.",
                    "Have the script use it, or print more digits. Then start in a new folder.",
                )


def _check_command(command: Sequence[str], keys: Sequence[str]) -> None:
    """`keys` are those that the user gave values to."""
    example = "python -m runner study scheduler=a,b -- python train.py --lr {lr} --seed {seed}"
    if not command:
        raise ConfigError("There is no command after --.", f"Write it like: {example} ...")
    for key in ["lr", "seed", *keys]:
        if not any(f"{{{key}}}" in word for word in command):
            otherwise = ", or leave that key out" if key in keys else ""
            raise ConfigError(
                f"The command ignores {key}: it has no {{{key}}}.",
                f"Pass it on, like --{key} {{{key}}}{otherwise}.",
            )
    for word in command:
        gap = re.fullmatch(r"(?:[-+\w.]+=)?\{([\w.]+)\}", word)
        if gap and gap[1] not in ("lr", "seed", "dir", *keys):
            raise ConfigError(
                f"The command has {word}, but {gap[1]} has no value.",
                f"Add {gap[1]}=... before --.",
            )
    if "{" not in command[0] and not shutil.which(command[0]):
        raise ConfigError(
            f"{command[0]} is not a program that can be run.",
            "Give the program and each argument as words of their own: python train.py ...",
        )


def _logged(name: str, logs: Sequence[RunLog]) -> list[tuple[RunLog, float]]:
    found = [(t, t.metrics[n]) for t in logs for n in matching_names(name, t.metrics)[:1]]
    return [(t, value) for t, cell in found if (value := NumberFormat().parse(cell)) is not None]


def _reported(name: str, logs: Sequence[RunLog], output: str) -> float | None:
    """What the logs agree on, or else what was printed."""
    values = [value for log, value in _logged(name, logs) if not log.partial]
    # One log may hold it in single precision.
    if values and all(math.isclose(value, values[0], rel_tol=1e-5) for value in values[1:]):
        return values[0]
    return last_printed(output, name)


def _silence(metric: str, logs: Sequence[RunLog]) -> str:
    unprinted = f"printed no line like {metric}=0.31"
    if not (scored := [log for log, _ in _logged(metric, logs)]):
        names = ", ".join(dict.fromkeys(name for log in logs for name in log.metrics))
        return f"gave no score: it {unprinted}, and logged {names or 'nothing that we read'}"
    if scored[0].partial:
        return f"gave no final score: it {unprinted}, and its last checkpoint {scored[0].ending}"
    return f"gave no single score: it {unprinted}, and its {len(scored)} logs disagree"
