"""A study's tasks. Each is a question of its own, and they share the budget and the time."""

import math
from collections.abc import Sequence
from dataclasses import replace

from runner.analysis.observations import Observation
from runner.analysis.study_model.question import Question, usual_budget
from runner.analysis.study_model.regret import Fit
from runner.analysis.study_result import StudyResult, StudyStatus
from runner.config.compare_checks import sign_of
from runner.study import pending, planner
from runner.study.forecast_result import forecast_result
from runner.study.pace import Pace
from runner.study.planner import Round
from runner.study.result import study_result
from runner.study.space import Space


class Task:
    """Its model numbers the entries from 0. The log and the backend number those of all tasks."""

    def __init__(self, whole: Space, number: int, budget: float, workers: int) -> None:
        self.members = [n for n, entry in enumerate(whole.entries) if entry.task == number]
        self.space = space = whole.only_task(number)
        self.pace = Pace(space.keys.max_time, workers)
        # One full run for each entry, and the rest by what a task usually needs.
        usual = [usual_budget(len(entry.keys) for entry in each.entries) for each in (space, whole)]
        share = len(self.members) + (budget - len(whole.entries)) * (usual[0] / usual[1])
        margin = space.keys.margin
        question = Question(
            starts=[entry.start for entry in space.entries],
            budget=share if whole.tasks[1:] else budget,
            sign=sign_of(space.compare),
            margin=margin.amount if margin else None,
            relative=bool(margin and margin.of_peak),
            lr_range=space.keys.lr_range,
            seed=space.first_seed,
            shortest=[entry.shortest for entry in space.entries],
            seeded=space.seeded,
            workers=workers,
            keys=space.tuned,
            entry_keys=[entry.keys for entry in space.entries],
            targets=space.tasks[0].targets,
        )
        self.fit = Fit(question, [])
        self._pending: pending.Pending = {}

    def plan_for(self, workers: int) -> None:
        """Our trainer knows how many it has only once its first runs have begun."""
        if workers != self.pace.workers:
            self.pace.workers = workers
            self.fit = Fit(replace(self.fit.question, workers=workers), self.fit.log)

    def observe(self, every: Sequence[Observation], unended: pending.Pending) -> None:
        self._pending = {
            trial._replace(entry=self.members.index(trial.entry)): stage
            for trial, stage in unended.items()
            if trial.entry in self.members
        }
        own = [
            replace(each, trial=each.trial._replace(entry=self.members.index(each.trial.entry)))
            for each in every
            if each.trial.entry in self.members
        ]
        if own != self.fit.log:
            self.fit = Fit(self.fit.question, own)

    @property
    def spent(self) -> float:
        """With what its pending runs will cost."""
        return math.fsum([*(run.cost for run in self.fit.log), *(t.cost for t in self._pending)])

    def result(self, status: StudyStatus) -> StudyResult:
        if self.fit.question.targets:
            return forecast_result(self.space, self.fit.question, self.fit.log, status)
        return study_result(self.space, self.fit, status)

    def plan(self, budget: float, share_of_time: float, free: int | None) -> Round | None:
        fit, ended = self.fit, math.fsum(each.cost for each in self.fit.log)
        budget = min(budget, self.pace.budget(ended, len(self.members), share_of_time))
        if budget != fit.question.budget:
            fit = Fit(replace(fit.question, budget=budget), fit.log)
        if not (asked := pending.plan(fit, self._pending, free) if free else planner.plan(fit)):
            return None
        in_time = asked.trials[: self.pace.next_batch([trial.cost for trial in asked.trials])]
        # A run that waited for a worker would start later than was allowed for.
        in_time = in_time[:free] if self.space.keys.max_time else in_time
        trials = [trial._replace(entry=self.members[trial.entry]) for trial in in_time]
        return Round(asked.stage, trials) if trials else None


def next_round(tasks: Sequence[Task], budget: float, free: int | None) -> Round | None:
    """Of the task that is furthest behind. What decided tasks leave goes to the others.

    Where runs overlap, `free` is the number of workers that have none.
    """
    left = budget - math.fsum(task.spent for task in tasks)
    tasks = sorted(tasks, key=lambda task: task.spent / task.fit.question.budget)
    if len(tasks) == 1:
        return tasks[0].plan(budget, 1.0, free)
    undecided = [task for task in tasks if not task.fit.decided]
    part = 1 / max(1, len(undecided))
    for task in tasks:
        if asked := task.plan(min(task.fit.question.budget, task.spent + left), part, free):
            return asked
    for task in undecided:
        if asked := task.plan(task.spent + min(left, max(1, part * left)), 1.0, free):
            return asked
    return None
