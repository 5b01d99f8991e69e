"""A study's runs as a user's command, with each `{key}` filled in."""

import math
import time
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from runner.analysis.observations import Observation
from runner.base import console
from runner.base.code_fingerprint import Fingerprint, changed_files, fingerprint_command, is_source
from runner.base.errors import ConfigError, show
from runner.base.files import display_path, json_safe
from runner.base.secrets import redact
from runner.config.overrides import filled, key_of, names_launcher
from runner.hydra_app.parse_overrides import as_typed
from runner.store.records import write_record
from runner.store.run_folder import STUDY_PLAN
from runner.study.backends.base import TrainFunction
from runner.study.backends.command_checks import (
    check_command,
    keys_in,
    require_effects,
    require_program,
)
from runner.study.backends.command_score import (
    RunOutput,
    ScoreReader,
    UnclearScore,
    raised_about_nan,
)
from runner.study.backends.output_log import OUTPUT
from runner.study.backends.subprocesses import UNREAD, Commands, Exit
from runner.study.backends.user_trainer import ExternalBackend
from runner.study.space import free_space
from runner.study.store import LoggedRun, Plan, read_log, read_plan
from runner.sweep.slurm_jobs import require_no_jobs

_LINES_SHOWN = 12


def launcher_words(words: Sequence[str]) -> list[str]:
    """The overrides that say where the command runs. It may have an `experiment` of its own."""
    end = words.index("--")
    presets = () if "experiment" in keys_in(words[end:]) else ("experiment=slurm",)
    return [word for word in words[:end] if names_launcher(word) or word.lstrip("+") in presets]


class CommandBackend(ExternalBackend):
    command: list[str]

    @staticmethod
    def accepts(words: Sequence[str], train: TrainFunction | None) -> bool:
        return "--" in words

    def __init__(self, words: Sequence[str], train: TrainFunction | None = None) -> None:
        """`words` are the overrides, then `--`, then the command."""
        super().__init__(words, train)
        end = words.index("--")
        overrides = [word for word in words[:end] if word not in launcher_words(words)]
        self.command = list(words[end + 1 :])
        space, self.typed = free_space(overrides), as_typed(overrides)
        check_command(self.command, space, seed_given="seed" in map(key_of, overrides))
        # That may load the program on the cluster's node.
        if "hydra.launcher.setup" not in map(key_of, words[:end]):
            require_program(self.command)
        self.space = replace(space, seeded="seed" in keys_in(self.command))
        self._reader = ScoreReader(space.compare.metric, space.keys.score, space.folder)
        self._shown_a_failure = self._a_run_has_ended = False
        # The size and time of each of the user's files, when they were last compared.
        self._file_states: dict[str, object] | None = None
        self._running: dict[Path, LoggedRun] = {}
        self._started: dict[Path, float] = {}

    def open(self) -> None:
        super().open()
        self._open_workers()

    @property
    def workers(self) -> int:
        return self._commands.workers

    @property
    def overlaps(self) -> bool:
        return self.workers > 1

    def fingerprint(self) -> Fingerprint:
        own = [{**self.space.fixed, **entry.params} for entry in self.space.entries]
        return fingerprint_command(
            [w for keys in own for w in filled(self.command, keys, self.typed)]
        )

    def reread(self, plan: Plan, logged: list[LoggedRun]) -> list[LoggedRun]:
        folder, reader = self.space.folder, self._reader
        earlier = read_plan(folder) if (folder / STUDY_PLAN).exists() else None
        before = earlier.score if earlier and plan.asks_the_same_as(earlier) else None
        plan.score = reader.pattern = reader.pattern or before
        runs = []
        for run in logged:
            has_output = run.folder and (folder / run.folder / OUTPUT).exists()
            if run.finished and has_output and (plan.score != before or not reader.has_read):
                output = self._output(run, folder / str(run.folder))
                if plan.score != before:
                    run = self._with_score(run, reader.read(output))
                else:
                    # The reader learns which line the earlier runs were read from.
                    with suppress(UnclearScore):
                        reader.read(output)
            runs.append(run)
        return runs

    def train(self, runs: Sequence[LoggedRun]) -> Generator[Observation]:
        self._move_displaced_aside()
        running, a_run_ended = self._running, False
        begun = {run.trial for run in running.values()}
        waiting = [run for run in runs if not run.finished and run.trial not in begun]
        # It is raised once the runs that have begun have ended, so that they are not lost.
        stop: ConfigError | None = None
        while running or (waiting and not stop):
            try:
                free = len(running) < self.workers and not stop
                if waiting and free:
                    self._require_same_code()
                    folder = self._make_folder(run := waiting.pop(0))
                    if unread := self._read_unread(run, folder):
                        a_run_ended = True
                        yield unread
                    else:
                        self._started[folder] = time.monotonic()
                        self._start(run, folder)
                        running[folder] = run
                elif free and a_run_ended and not self._has_exit():
                    break
                else:
                    if self.overlaps and not self._has_exit(within=1):
                        self.while_waiting()
                    ended, a_run_ended = self._next_exit(), True
                    run = running.pop(ended.folder)
                    if started := self._started.pop(ended.folder, None):
                        self.seconds[run.trial] = time.monotonic() - started
                    self._forget_written_files()
                    yield self._observe(run, ended)
            except ConfigError as error:
                stop = stop or error
        if stop:
            raise stop
        # The runs that end first may be those that learn nothing, and so score the same.
        if not any(run.stage == "scan" for run in running.values()):
            log = read_log(self.space.folder)
            require_effects(log, self.space.compare.metric, self.space.seeded)

    def train_again(self, run: LoggedRun, folder: Path) -> Observation:
        self._start(run, self._make_folder(run, folder))
        return self._observe(run, self._next_exit())

    def _open_workers(self) -> None:
        require_no_jobs(self.space.folder)
        commands = Commands(self.space.sweep.workers, self.space.keys.timeout)
        self._commands = self.enter_context(closing(commands))

    def _start(self, run: LoggedRun, folder: Path) -> None:
        self._commands.start(self._words(run, folder), folder, run.trial)

    def _has_exit(self, within: float = 0) -> bool:
        return self._commands.has_exit(within)

    def _next_exit(self) -> Exit:
        return self._commands.next_exit()

    def _words(self, run: LoggedRun, folder: Path) -> list[str]:
        return filled(self.command, self._params(run, folder), self.typed)

    def _output(self, run: LoggedRun, folder: Path, started: float = 0.0) -> RunOutput:
        return RunOutput(folder, list(map(show, run.params.values())), started)

    def _observe(self, run: LoggedRun, ended: Exit) -> Observation:
        output, metric = self._output(run, ended.folder, ended.started), self._reader.metric
        if not ended.problem:
            ended.write(run.trial)
        if scored := self._read(run, output, ended.problem):
            return scored
        problem = ended.problem or output.why_no_score(metric)
        if self._reader.pattern and not ended.problem:
            problem = "gave no score: study.score finds no number in its output"
        return self._report_failure(run, output, f"{problem}.")

    def _report_failure(self, run: LoggedRun, output: RunOutput, problem: str) -> Observation:
        error = f"the command {problem}"
        text = f"Run {run.number} failed: {error}"
        if not self._shown_a_failure:
            last = [redact(row)[:300] for row in output.text.strip().splitlines()[-_LINES_SHOWN:]]
            text += "\n  ".join([f"\nThe end of {display_path(output.folder / OUTPUT)}:", *last])
        console.warn(text)
        self._shown_a_failure = True
        return self._failed(run, error)

    def _read(self, run: LoggedRun, output: RunOutput, problem: str | None) -> Observation | None:
        if problem:
            (output.folder / UNREAD).unlink(missing_ok=True)
            metric = self._reader.metric
            nan = raised_about_nan(output.text) and not math.isfinite(
                output.other_metric(metric) or 0
            )
            return self._scored(run, {metric: math.nan}) if nan else None
        if (score := self._reader.read(output)) is None:
            return None
        (output.folder / UNREAD).unlink()
        warnings = []
        if math.isfinite(score) and (early := output.scored_early(self._reader.metric, score)):
            unit, then, last = early
            fix = "Have the script evaluate at its end."
            if not then:
                problem = f"gave no final score: it evaluated only at {unit} 0 of {last:,g}. {fix}"
                return self._report_failure(run, output, problem)
            when = f"{unit} {then:,g} of {last:,g}" if run.length == 1 else "before their end"
            runs = "The scores" if run.length == 1 else "The scores of short runs"
            warnings.append(f"{runs} are from {when}. {fix}")
        key, name = self._metric_on_test()
        on_test = {} if (value := output.other_metric(name)) is None else {key: value}
        scored = self._scored(run, {**on_test, self._reader.metric: score})
        return replace(scored, warnings=warnings)

    def _read_unread(self, run: LoggedRun, folder: Path) -> Observation | None:
        if ended := Exit.read(folder, run.trial):
            output = self._output(run, folder, ended.started)
            if scored := self._read(run, output, ended.problem):
                return scored
            (folder / UNREAD).unlink(missing_ok=True)
        return None

    def _with_score(self, run: LoggedRun, score: float | None) -> LoggedRun:
        if score is None and run.status == "completed":
            raise ConfigError(
                f"study.score='{self._reader.pattern}' finds no number in the output of run "
                f"{run.folder}, which has finished.",
                "Give a pattern that fits every run.",
            )
        metrics = json_safe({**run.metrics, self._reader.metric: score})
        finite = metrics[self._reader.metric] is not None
        return replace(run, status="completed" if finite else "diverged", metrics=metrics)

    def _changed_files(self) -> list[str]:
        code = read_plan(self.space.folder).code
        states: dict[str, object] = {}
        for name in code:
            with suppress(OSError):
                states[name] = (stat := Path(name).stat()).st_size, stat.st_mtime_ns
        changed = [] if states == self._file_states else changed_files(code, self.fingerprint())
        if not changed:
            self._file_states = states
        return changed

    def _forget_written_files(self) -> None:
        """A file that the command names, and that its first run changes, is one that it writes."""
        if not self._a_run_has_ended:
            self._a_run_has_ended, plan = True, read_plan(self.space.folder)
            written = [name for name in self._changed_files() if not is_source(name)]
            plan.code = {name: digest for name, digest in plan.code.items() if name not in written}
            write_record(self.space.folder / STUDY_PLAN, plan)

    def _must_not_change(self, name: str) -> bool:
        ignore = self.space.keys.on_code_change == "ignore"
        return not ignore and (self._a_run_has_ended or is_source(name))

    def _require_same_code(self) -> None:
        """Each run reads the files anew, so an edit would reach the rest of this study."""
        if changed := list(filter(self._must_not_change, self._changed_files())):
            raise ConfigError(
                f"Your code was changed while the study ran: {', '.join(changed)}.",
                "Put the old code back, and resume it. If the edit changes no score, resume it "
                "with study.on_code_change=check.",
            )
