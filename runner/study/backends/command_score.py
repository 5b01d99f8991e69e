"""The score of a command's run: from the logs in its folder, or else from what it printed."""

import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from runner.base import console
from runner.base.errors import ConfigError
from runner.base.files import display_path
from runner.base.secrets import redact, unredact
from runner.config.overrides import command
from runner.importers.column_names import matching_names
from runner.importers.find_logs import find_logs
from runner.importers.printed_score import (
    Question,
    Score,
    find_score,
    printed_early,
    read_by_pattern,
)
from runner.importers.run_log import RunLog
from runner.study.backends.output_log import OUTPUT
from runner.tabular.parse_numbers import NumberFormat

_TAIL_BYTES = 2**24


class UnclearScore(ConfigError):
    """The user must say which line holds the score."""


class RunOutput:
    def __init__(self, folder: Path, run_values: Collection[str], started: float = 0.0) -> None:
        """Logs from before `started` are an earlier try's."""
        self.folder, self._run_values = folder, run_values
        with (folder / OUTPUT).open("rb") as file:
            file.seek(max(0, (folder / OUTPUT).stat().st_size - _TAIL_BYTES))
            self.text = unredact(file.read().decode(errors="replace"))
        logs, self._damaged = find_logs([folder])
        self.logs = [log for log in logs if log.written >= started]

    def logged(self, metric: str) -> float | None:
        """What its logs agree on."""
        values = [value for log, value in self._in_logs(metric) if not log.partial]
        diverged = not any(map(math.isfinite, values))
        # One log may hold it in single precision.
        agree = diverged or all(math.isclose(value, values[0], rel_tol=1e-5) for value in values)
        return values[0] if values and agree else None

    def printed(self, metric: str, labels: Collection[str] = ()) -> Score | Question | None:
        return find_score(self.text, metric, labels, self._run_values)

    def other_metric(self, metric: str) -> float | None:
        """One that is not worth a question."""
        if (value := self.logged(metric)) is not None:
            return value
        found = self.printed(metric)
        return found.value if isinstance(found, Score) else None

    def scored_early(self, metric: str, score: float) -> tuple[str, float, float] | None:
        """If training went on after this score: the unit, its count then, and the last."""
        for log, value in self._in_logs(metric):
            if value == score and not log.partial:
                steps = log.scored_at(matching_names(metric, log.metrics)[0])
                return steps and ("step", *steps)
        return printed_early(self.text, metric, score)

    def why_no_score(self, metric: str) -> str:
        unprinted = f"printed no line like {metric}=0.31"
        if why := next(iter(self._damaged.values()), None):
            return f"gave no score: it {unprinted}, and its log {why}"
        if not (scored := [log for log, _ in self._in_logs(metric)]):
            names = ", ".join(dict.fromkeys(name for log in self.logs for name in log.metrics))
            return f"gave no score: it {unprinted}, and logged {names or 'nothing that we read'}"
        if scored[0].partial:
            ending = scored[0].ending
            return f"gave no final score: it {unprinted}, and its last checkpoint {ending}"
        return f"gave no single score: it {unprinted}, and its {len(scored)} logs disagree"

    def _in_logs(self, metric: str) -> list[tuple[RunLog, float]]:
        found = []
        for log in self.logs:
            names = matching_names(metric, log.metrics)
            if names and (value := NumberFormat().parse(log.metrics[names[0]])) is not None:
                found.append((log, value))
        return found


class ScoreReader:
    """Reads all of a study's runs in the same way, and says once what that is."""

    def __init__(self, metric: str, pattern: str | None, study_folder: Path) -> None:
        self.metric, self.pattern, self._study_folder = metric, pattern, study_folder
        self._labels: Sequence[str] = ()
        self.has_read = False

    def read(self, output: RunOutput) -> float | None:
        """None if there is no score. Raises `UnclearScore`."""
        if self.pattern:
            value, source = read_by_pattern(output.text, self.pattern), "study.score"
            if value is None and not self.has_read:
                problem = f"study.score='{self.pattern}' finds no number in"
                raise self._question(problem, output, output.printed(self.metric))
        elif (value := output.logged(self.metric)) is not None:
            source = f"the {output.logs[0].trainer} log in each run's folder"
        elif isinstance(found := output.printed(self.metric, self._labels), Score):
            value, source = found.value, f"the last line like this:\n  {_short(found.line)}"
            self._labels = self._labels or found.labels
        elif found:
            raise self._question(
                f"It is not clear which {self.metric} is the score in", output, found
            )
        if value is not None and not self.has_read:
            console.say(f"Reading {self.metric}, here {value:.6g}, from {source}")
            self.has_read = True
        return value

    def _question(self, problem: str, output: RunOutput, found: object) -> UnclearScore:
        lines = [f"{problem} {display_path(output.folder / OUTPUT)}."]
        if isinstance(found, Score):
            lines.append(f"  {_short(found.line)}")
        for each in found.candidates if isinstance(found, Question) else ():
            reading = "no number can be read here" if each.value is None else f"{each.value:.10g}"
            # The pattern for a line that holds a secret would spell parts of it out.
            if each.pattern and redact(each.line) == each.line:
                reading = f"for {reading}, add study.score='{each.pattern}'"
            lines += [f"  {_short(each.line)}", f"      {reading}"]
        resume = command(["resume", display_path(self._study_folder)])
        return UnclearScore(
            "\n".join(lines),
            "study.score is a regular expression whose one group is the score, read from its last "
            f"match. The runs so far are kept:\n  {resume} study.score=...",
        )


def raised_about_nan(text: str) -> bool:
    """Whether the output ends with an exception such as `ValueError: the loss is NaN`."""
    last = text.rstrip().rpartition("\n")[2]
    pattern = r"(?i)[\w.]*(error|exception): .*\b(nan|(non.?|not )finite|diverge[ds])\b"
    return bool(re.match(pattern, last))


def _short(line: str) -> str:
    return redact(line)[:200]
