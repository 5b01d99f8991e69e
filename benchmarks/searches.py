"""The study, a grid and Optuna on the same tables of real runs."""

import math
from collections.abc import Sequence
from statistics import fmean

import optuna

from runner.analysis.statistics import compare_with_best

from benchmarks.measure import table
from benchmarks.replay import TABLES, Marks, Table, mark, replay_study, starting_rates

_STUDIES = 400


def _grid(truth: Table, number: int, start: float, margin: float) -> Marks:
    """5 rates around the start, a factor of 3 apart, on 5 seeds. Judged as a sweep is."""
    train, names = truth.trainer(number), list(truth.best)
    chosen: list[tuple[float, list[float]]] = []
    for name in names:
        runs = {
            rate: [train({"scheduler": name, "lr": rate, "seed": seed}) for seed in range(5)]
            for rate in (start * 3**power for power in range(-2, 3))
        }
        eligible = [pair for pair in runs.items() if all(map(math.isfinite, pair[1]))]
        chosen.append(min(eligible, key=lambda pair: fmean(pair[1]), default=(start, [])))
    gaps = compare_with_best([dict(enumerate(scores)) for _, scores in chosen], sign=1)
    worse, best = [names[index] for index, gap in gaps if gap.verdict == "worse"], gaps[0][0]
    return mark(truth, names[best], chosen[best][0], 25 * len(names), margin, worse)


def _optuna(truth: Table, number: int, runs: int, margin: float) -> Marks:
    """Its default sampler over the range that a study scans, with a new seed for each trial."""
    train = truth.trainer(number)

    def objective(trial: optuna.Trial) -> float:
        name = trial.suggest_categorical("scheduler", list(truth.best))
        rate = trial.suggest_float("lr", 1e-4, 10, log=True)
        loss = train({"scheduler": name, "lr": rate, "seed": trial.number})
        return loss if math.isfinite(loss) else math.inf

    search = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=number))
    search.optimize(objective, n_trials=runs)
    return mark(truth, search.best_params["scheduler"], search.best_params["lr"], runs, margin, [])


def _row(name: str, marks: Sequence[Marks]) -> list[str]:
    def share(outcomes: Sequence[bool]) -> str:
        return f"{fmean(outcomes):.1%}" if outcomes else ""

    study, judges = name.startswith("study"), name != "Optuna"
    return [
        name,
        f"{fmean(m.runs for m in marks):.0f}",
        f"{fmean(m.regret for m in marks):.3f}",
        share([m.decided for m in marks] * study),
        share([m.wrong for m in marks]),
        share([m.unfair for m in marks] * judges),
        share([caught for m in marks for caught in m.caught] * judges),
        share([not m.within_bound for m in marks if m.within_bound is not None]),
        share([m.held for m in marks if m.held is not None]),
    ]


def compare() -> None:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    for path in sorted(TABLES.glob("*.csv")):
        truth, starts = Table(path), list(enumerate(starting_rates(_STUDIES)))
        ours = [replay_study(truth, n, start) for n, start in starts]
        found = {
            "study": ours,
            "study, 40 runs": [replay_study(truth, n, s, "study.max_runs=40") for n, s in starts],
            # Each is held to the margin that the study measured.
            "grid, 5 rates × 5 seeds": [_grid(truth, n, s, ours[n].margin) for n, s in starts],
            "Optuna": [_optuna(truth, n, ours[n].runs, ours[n].margin) for n, _ in starts],
        }
        title = f"{path.stem}, margin {fmean(m.margin for m in ours):.3f}"
        shares = ["decided", "wrong", "false worse", "caught", "past its bound", "held"]
        table([title, "runs", "regret", *shares], [_row(*pair) for pair in found.items()])
