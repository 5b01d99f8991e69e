"""What to run next where the evidence is thin, as commands to paste."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from runner.analysis import statistics
from runner.analysis.ranking import Comparison, Entry, Ranking
from runner.base import console
from runner.base.errors import show
from runner.base.files import shown
from runner.config.job import Job
from runner.config.overrides import assignment, command, key_of, without
from runner.report.wording import listing

_FIRST_SEEDS = 5
# A gap that needs more seeds than this is named, but does not size the command.
_PRACTICAL_SEEDS = 50
_PENDING = ("interrupted", "running", "not started")


@dataclass(frozen=True)
class Advice:
    text: str
    commands: list[str]


class Adviser:
    def __init__(self, comparison: Comparison, out: Path) -> None:
        self._comparison, self._out = comparison, out
        self._folders: list[Path] = []

    def about(self, ranking: Ranking) -> list[Advice]:
        if any(run.status in _PENDING for run in self._comparison.found.excluded):
            return [Advice("Finish the remaining runs before you add any.", [])]
        rates = list(self._rates(ranking))
        return [*rates, *self._seeds(ranking, after_rates=bool(rates))]

    def then(self) -> Advice | None:
        """The command that compares again, with the runs advised so far."""
        if not self._folders:
            return None
        keys, found = self._comparison.keys, self._comparison.found
        stored = found.runs[0].job.compare
        changed = [f"compare.{k}={show(v)}" for k, v in vars(keys).items() if v != vars(stored)[k]]
        folders = [shown(folder) for folder in (*found.sources, *self._folders)]
        return Advice("Then compare them all:", [command(["compare", *folders, *changed])])

    def _rates(self, ranking: Ranking) -> Iterator[Advice]:
        sweeps, reasons = [], []
        for entry in ranking.entries:
            fixed = entry.candidates[0].runs[0].job.scheduler.kind == "adafactor"
            if fixed or (entry.chosen and not (entry.edge and entry.chosen.rate)):
                continue
            rates = sorted({candidate.rate for candidate in entry.candidates} - {0.0})
            if entry.edge == "highest":
                rates.reverse()
            if not rates:
                continue
            # Two more along the grid, at its own spacing, up to tenfold.
            ratio = rates[0] / rates[1] if len(rates) > 1 else 3 if entry.chosen else 0.1
            ratio = min(max(ratio, 0.1), 10)
            start = entry.chosen or entry.candidates[0]
            job = start.runs[0].job
            scales = {candidate.runs[0].job.lr_scale for candidate in entry.candidates}
            by_scale = len(scales) > 1 or start.peak is None or not entry.chosen
            key = "lr_scale" if by_scale else "optimizer.lr"
            now = job.lr_scale if by_scale else job.lr
            values = sorted({float(f"{now * ratio**power:.3g}") for power in (1, 2)})
            seeds = entry.shared_seeds or [run.seed for run in start.runs]
            swept = [f"{key}={','.join(f'{value:g}' for value in values)}"]
            sweeps.append((job, swept if job.branch_from else [*swept, _seed_list(seeds)]))
            reasons.append(
                f"{entry.label} did best at the {entry.edge} rate tried"
                if entry.chosen
                else f"{entry.label} diverged at every rate"
            )
        if sweeps:
            yield Advice(f"{listing(reasons)}. Widen the grid:", self._commands(sweeps, "rates"))

    def _seeds(self, ranking: Ranking, after_rates: bool) -> Iterator[Advice]:
        best, *others = ranking.entries
        needs: dict[str, int] = {}
        reasons = []
        undecided = [e for e in others if e.scores and e.gap.verdict != "worse"]
        for entry in undecided:
            need, reason = _need(entry, ranking.tests)
            reasons.append(reason)
            if need:
                needs[entry.label] = need
        if not undecided:
            return
        if len(reasons) > 5:
            reasons[4:] = [f"{len(reasons) - 4} more entries are undecided"]
        text = f"{'; '.join(reasons)}."
        runs = [run for entry in (best, *undecided) for c in entry.candidates for run in c.runs]
        # A branch must keep its parent's seed.
        if not needs or any(run.job.branch_from for run in runs):
            yield Advice(text, [])
            return
        total = max((n for n in needs.values() if n <= _PRACTICAL_SEEDS), default=0)
        total = total or min(needs.values())
        rivals = [entry for entry in undecided if needs.get(entry.label, total + 1) <= total]
        more = total - min(entry.gap.seeds for entry in rivals)
        first = 1 + max(run.seed for run in runs)
        seeds = [_seed_list(range(first, first + more))]
        sweeps = [(e.chosen.runs[0].job, seeds) for e in (best, *rivals) if e.chosen]
        add = "If the wider grid keeps the same best rates, add" if after_rates else "Add"
        yield Advice(
            f"{text} {add} {console.count(more, 'seed')} at the chosen rates:",
            self._commands(sweeps, "seeds"),
        )

    def _commands(self, sweeps: Sequence[tuple[Job, list[str]]], purpose: str) -> list[str]:
        merged: list[tuple[Job, list[str]]] = []
        for job, swept in sweeps:
            words = [*without(job.origin.overrides, *map(key_of, swept)), *swept]
            same_place = (w for other, w in merged if _place(other) == _place(job))
            if not any(_merge(earlier, words, job) for earlier in same_place):
                merged.append((job, words))
        return [self._command(job, words, purpose) for job, words in merged]

    def _command(self, job: Job, words: list[str], purpose: str) -> str:
        names = (self._out.with_name(f"{self._out.name}_{purpose}{n}") for n in count(1))
        folder = next(name for name in names if not name.exists() and name not in self._folders)
        self._folders.append(folder)
        project = _place(job)[0]
        elsewhere = project and Path(project).is_dir() and Path(project) != Path.cwd()
        target = assignment("hydra.sweep.dir", str(folder) if elsewhere else shown(folder))
        line = command(["-m", *job.origin.flags, *words, target])
        return f"(cd {shlex.quote(project)} && {line})" if elsewhere else line


def _need(entry: Entry, tests: int) -> tuple[int | None, str]:
    """How many seeds in all, and why."""
    gap = entry.gap
    if gap.verdict == "unknown":
        return _FIRST_SEEDS, f"{entry.label} needs more seeds in common with the best"
    if gap.effect is None and not gap.diff:
        return None, f"{entry.label} scored the same as the best on every seed"
    if gap.effect is None:
        return gap.seeds + 3, f"{entry.label}'s gap is the same on every seed, so has no test"
    need = statistics.seeds_needed(gap.effect, tests, gap.seeds)
    amount = f"about {need:,}" if need else f"over {statistics.MOST_SEEDS:,}"
    return need, f"{entry.label}'s gap needs {amount} seeds"


def _place(job: Job) -> tuple[str, list[str]]:
    """The folder that a job's command must be run from, if it matters, and its flags."""
    ours = all(part.built_in and not part.keys.get("path") for part in job.parts)
    own_configs = job.origin.flags or Path(job.origin.working_folder, "conf").is_dir()
    anywhere = ours and not (job.branch_from or own_configs)
    return "" if anywhere else job.origin.working_folder, job.origin.flags


def _merge(earlier: list[str], words: list[str], job: Job) -> bool:
    """Fold `words` into an earlier command that differs from it in one choice of option."""
    if list(map(key_of, earlier)) != list(map(key_of, words)):
        return False
    differing = [index for index, word in enumerate(words) if word != earlier[index]]
    if len(differing) != 1 or key_of(words[differing[0]]) not in job.origin.choices:
        return False
    earlier[differing[0]] += "," + words[differing[0]].partition("=")[2]
    return True


def _seed_list(seeds: Sequence[int]) -> str:
    if isinstance(seeds, range) and len(seeds) > 8:
        return f"seed=range({seeds.start},{seeds.stop})"
    return f"seed={','.join(map(str, seeds))}"
