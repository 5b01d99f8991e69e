"""A study from start to end: the method asks, a trainer answers, and the findings are saved."""

import hashlib
import math
import shlex
from collections.abc import Collection
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from runner.analysis.answer import Rules, Trial
from runner.analysis.findings import Findings, Point
from runner.base import console, ranks
from runner.base.errors import ConfigError, FailFast, RunnerError
from runner.base.files import absolute, display_path, write_json
from runner.config.compare_checks import sign_of
from runner.report.study_publish import publish_study
from runner.store.run_folder import STUDY, removed_if_empty
from runner.study.backends.base import Ending, Trainer
from runner.study.planner import Round, Study
from runner.study.store import Charter, earlier_charter
from runner.tracking.progress import StudyProgress

_RUNS_AN_ENTRY = 50


def conduct(trainer: Trainer) -> Findings:
    """Begin the study or go on with it. However it ends, study.json says where it stands."""
    rules, asked = _rules(trainer), _charter(trainer)
    earlier = None
    if not trainer.may_start_over():
        earlier = trainer.lead(lambda: earlier_charter(trainer.folder, asked))
    mode = "min" if rules.sign > 0 else "max"
    findings = Findings(trainer.compare.metric, mode, asked.budgets[-1], trainer.subject)
    if earlier:
        asked.budgets, asked.reused = sorted({*earlier.budgets, *asked.budgets}), earlier.reused
    else:
        asked.reused = trainer.lead(lambda: _reused(trainer))
    with removed_if_empty(trainer.folder), trainer:
        trainer.claim()
        trainer.lead(lambda: asked.write(trainer.folder))
        sitting = _Sitting(trainer, rules, asked, findings)
        try:
            if not (trainer.folder / STUDY).exists():
                sitting.save()
            sitting.carry_out()
            findings.status = "completed"
        except (Exception, FailFast):
            findings.status = "failed"
            raise
        finally:
            sitting.save()
    if not ranks.rank():
        publish_study(findings, trainer.folder, asked, trainer.keys.report, trainer.mirror)
    return findings


class _Sitting:
    def __init__(
        self, trainer: Trainer, rules: Rules, charter: Charter, findings: Findings
    ) -> None:
        self._trainer, self._budgets, self._findings = trainer, charter.budgets, findings
        self._labels = [contender.label for contender in trainer.contenders]
        self._points: dict[Trial, Point] = {}
        for entry, rate, seed, score in charter.reused:
            status = "diverged" if score is None else "completed"
            point = Point(self._labels[entry], rate, seed, "reused", status, score)
            self._points[Trial(entry, rate, seed)] = point
        self._study = Study(rules, {t: _told(point) or 0.0 for t, point in self._points.items()})

    def carry_out(self) -> None:
        findings, folder = self._findings, display_path(self._trainer.folder)
        entries = console.count(len(self._labels), "entry", "entries")
        console.say(f"Study of {entries}, in at most {findings.max_runs:,} runs, in {folder}")
        with closing(StudyProgress(findings.max_runs)) as progress:
            for budget in self._budgets:
                if self._study.answer().decided:
                    break
                rounds = self._study.rounds(budget)
                try:
                    asked = next(rounds)
                    while True:
                        asked = rounds.send(self._play(asked, progress))
                except StopIteration:
                    pass

    def save(self) -> None:
        findings, trainer = self._findings, self._trainer
        findings.take(self._study.answer(), trainer.contenders, self._points)
        if not ranks.rank():
            write_json(trainer.folder / STUDY, asdict(findings))

    def _play(self, asked: Round, progress: StudyProgress) -> list[float | None]:
        first = not self._findings.runs
        leader = None if asked.leader is None else self._labels[asked.leader]
        progress.begin(asked.stage, leader, self._findings.runs, len(asked.trials))
        ended: dict[Trial, Ending] = {}
        for trial, ending in self._trainer.train(asked.trials):
            ended[trial] = ending
            progress.advance()
            # Two for each entry, since one rate or one entry may fail alone.
            if first and len(ended) == min(max(4, 2 * len(self._labels)), len(asked.trials)):
                _require_a_sound_run(ended.values())
        # In the order asked, not the order in which they happened to end.
        for trial in asked.trials:
            self._points[trial] = self._point(trial, asked.stage, ended[trial])
        self._findings.runs += len(ended)
        return [_told(self._points[trial]) for trial in asked.trials]

    def _point(self, trial: Trial, stage: str, ending: Ending) -> Point:
        score = test = None
        if ending.status == "completed":
            score = _score(ending, self._findings.metric)
            test = ending.metrics.get(self._findings.test_metric)
        status = "diverged" if ending.status == "completed" and score is None else ending.status
        label = self._labels[trial.entry]
        return Point(label, trial.rate, trial.seed, stage, status, score, test, ending.folder)


def _require_a_sound_run(first: Collection[Ending]) -> None:
    errors = [ending.error for ending in first if ending.status == "failed"]
    if errors and not any(ending.status in ("completed", "diverged") for ending in first):
        raise RunnerError(
            f"The study's first {console.count(len(errors), 'run')} all failed: {errors[0]}",
            "Mend that, and give the same command again.",
        )


def _told(point: Point) -> float | None:
    """What the method is told."""
    return None if point.status == "failed" else math.nan if point.score is None else point.score


def _score(ending: Ending, metric: str) -> float | None:
    if metric not in ending.metrics:
        raise ConfigError(
            f"compare.metric={metric} is not a metric of these runs.",
            f"Use one of: {', '.join(n for n in ending.metrics if not n.startswith('test/'))}.",
        )
    return ending.metrics[metric]


def _rules(trainer: Trainer) -> Rules:
    margin = trainer.keys.margin
    return Rules(
        starts=[contender.start for contender in trainer.contenders],
        sign=sign_of(trainer.compare),
        margin=margin.amount if margin else None,
        relative=bool(margin and margin.of_peak),
        lr_range=trainer.keys.lr_range,
        seed=trainer.seed,
    )


def _charter(trainer: Trainer) -> Charter:
    keys, contenders = trainer.keys, trainer.contenders
    budget = keys.max_runs or _RUNS_AN_ENTRY * len(contenders)
    if budget < len(contenders):
        raise ConfigError(
            f"study.max_runs={budget} is less than a run for each of {len(contenders)} entries.",
            f"Raise it. An answer usually takes about {30 * len(contenders)}.",
        )
    identities = "".join(contender.identity for contender in contenders)
    question = {
        "entries": [contender.label for contender in contenders],
        "their settings, as a digest": hashlib.sha256(identities.encode()).hexdigest()[:12],
        "starting rates": [contender.start for contender in contenders],
        "seed": trainer.seed,
        "compare.metric": trainer.compare.metric,
        "compare.mode": "min" if sign_of(trainer.compare) > 0 else "max",
        "study.margin": keys.margin and [keys.margin.amount, keys.margin.of_peak],
        "study.lr_range": keys.lr_range and list(keys.lr_range),
        "study.reuse": list(keys.reuse),
    }
    question["command"] = trainer.command and shlex.join(trainer.command)
    charter = Charter(question, [budget], trainer.words, str(Path.cwd()), str(trainer.folder))
    charter.command, charter.function = trainer.command, trainer.function
    charter.fixed, charter.typed = dict(trainer.fixed), dict(trainer.typed)
    return charter


def _reused(trainer: Trainer) -> list[list[float | None]]:
    names, metric = trainer.keys.reuse, trainer.compare.metric
    for name in names:
        if not absolute(name).is_dir():
            raise ConfigError(f"study.reuse holds {name}, which is not a folder.", "Correct it.")
    low, high = trainer.keys.lr_range or (0, math.inf)
    found = {
        trial: ending.metrics.get(metric) if ending.status == "completed" else None
        for trial, ending in trainer.earlier(list(map(absolute, names)))
        if (metric in ending.metrics or ending.status == "diverged")
        and (trial.rate is None or low <= trial.rate <= high)
    }
    if found:
        console.say(f"Reusing {console.count(len(found), 'earlier run')} for the tuning.")
    elif names:
        console.warn(f"study.reuse holds no run of these entries with {metric}, so none is reused.")
    return [[*trial, score] for trial, score in found.items()]
