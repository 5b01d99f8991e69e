"""What a study prints before it spends, and as it goes."""

from collections.abc import Sequence

from runner.analysis.study_model.question import Question
from runner.analysis.study_result import StudyResult
from runner.base import console
from runner.base.files import display_path
from runner.report.formatting import listing
from runner.report.study_sentences import full_runs, length_in_words
from runner.study.pace import Pace
from runner.study.space import Space
from runner.study.store import LoggedRun
from runner.tracking.progress import bar

# In full runs an entry: what a decision has cost on our tables, where short runs could be trusted.
TYPICAL_COST = 6


class StudyProgress:
    """A bar with the cost, the leader and the bound. Outside a terminal, a line for each round."""

    def __init__(self, space: Space, question: Question, pace: Pace) -> None:
        self._question, self._pace = question, pace
        self._spent, self._said_the_time = 0.0, False
        _introduce(space, question)
        self._bar = bar("study", int(question.budget), timed=False)

    def begin_round(self, runs: Sequence[LoggedRun], so_far: StudyResult) -> None:
        self._spent, standing = so_far["cost"], "no leader yet"
        if so_far["recommended"]:
            standing = f"{so_far['recommended']} leads"
        if so_far["bound"] is not None:
            standing += f", bound {so_far['bound']:.3g}, margin {so_far['margin']:.3g}"
        if self._bar.disable:
            lengths = [length_in_words(length) for length in sorted({run.length for run in runs})]
            work = f"{console.count(len(runs), 'run')} at {listing(lengths, 'or')}"
            console.say(f"  cost {self._spent:.1f}, {standing}. Next: {work}")
        self._bar.set_description_str(runs[0].stage, refresh=False)
        self._bar.set_postfix_str(console.printable(standing), refresh=False)
        self.advance(0, timed=False)

    def advance(self, cost: float, timed: bool) -> None:
        """`timed` says that enough runs have ended to tell the pace."""
        self._spent += cost
        self._bar.n = round(self._spent, 1)
        self._bar.refresh()
        if timed and not self._said_the_time and (each := self._pace.seconds(1)):
            budget, self._said_the_time = self._question.budget, True
            typical = min(budget, TYPICAL_COST * len(self._question.starts))
            most, usual = (_in_words(each * (cost - self._spent)) for cost in (budget, typical))
            text = f"At this pace, the rest of the budget takes {most}."
            if self._spent < typical < budget:
                text += f" A typical study needs about {usual} more."
            console.say(text)

    def close(self) -> None:
        self._bar.close()


def _introduce(space: Space, question: Question) -> None:
    labels = [entry.label for entry in space.entries]
    console.say(f"Study of {listing(labels)}, in {display_path(space.folder)}")
    rates = "the peak rate of each, from 0.0001 to 10, and further if the best is at an end"
    if question.lr_range:
        rates = "the peak rate of each, from {:g} to {:g}".format(*question.lr_range)
    console.say(f"  It varies {rates if any(question.starts) else 'only the seed'}.")
    budget = f"  It spends at most {full_runs(question.budget)}"
    if (shortest := min(entry.shortest for entry in space.entries)) < 1:
        budget += f", and begins with runs of {length_in_words(shortest)}"
    console.say(f"{budget}.")
    for reason in dict.fromkeys(entry.why_full_length for entry in space.entries):
        if reason:
            own = [entry.label for entry in space.entries if entry.why_full_length == reason]
            console.say(f"  Every run of {listing(own)} is full length: {reason}.")


def _in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.2g} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"
