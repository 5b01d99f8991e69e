"""NePS's PriorBand on a table. NePS pins other packages, so this runs in its own environment.

The arguments are a table's name, the number of replays and the budgets. It prints the choices.
"""

import json
import sys
from collections.abc import Sequence

import neps
import numpy as np
import torch

from runner.analysis.observations import Trial

from benchmarks.truths import TABLES, Table, Truth
from benchmarks.tuners import HIGH, LOW, Log, starting_rate


def priorband(truth: Truth, replay: int, budgets: Sequence[int]) -> list[Trial]:
    """Its prior is the rate that the study starts from, with low confidence."""
    torch.manual_seed(replay)
    np.random.seed(replay)
    prior = starting_rate(replay)
    space = neps.SearchSpace(
        {
            "entry": neps.HPOCategorical(list(range(len(truth.best)))),
            "rate": neps.HPOFloat(LOW, HIGH, log=True, prior=prior, prior_confidence="low"),
            "sixteenths": neps.HPOInteger(1, 16, is_fidelity=True),
        }
    )
    log, search = Log(truth, replay), neps.AskAndTell(neps.algorithms.priorband(space, eta=4))
    while log.cost < max(budgets):
        trial = search.ask()
        entry, rate, sixteenths = (trial.config[key] for key in ("entry", "rate", "sixteenths"))
        search.tell(trial, log.train(Trial(int(entry), float(rate), 0, sixteenths / 16)))
    return [log.winner(budget) for budget in budgets]


if __name__ == "__main__":
    name, replays, *budgets = sys.argv[1:]
    table, asked = Table(TABLES / f"{name}.csv"), list(map(int, budgets))
    print(json.dumps([priorband(table, replay, asked) for replay in range(int(replays))]))
