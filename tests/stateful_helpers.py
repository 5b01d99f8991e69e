"""A user's module of helpers that remember things from call to call."""

import itertools
import os
import random
import time

import numpy as np
import torch

calls, phase = 0, 0
settings = {"nested": {"seen": []}, "scale": 1.0}


class Slotted:
    __slots__ = ("calls",)


def reset():
    global calls, phase, ticks, generators, slotted, total
    calls, phase, ticks, total = 0, 0, itertools.count(), torch.zeros(())
    generators = np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0)
    settings["nested"]["seen"].clear()
    slotted = Slotted()
    slotted.calls = 0


def count():
    global calls
    calls += 1
    return calls


def count_in_a_list():
    settings["nested"]["seen"].append(None)
    return len(settings["nested"]["seen"])


def count_in_slots():
    slotted.calls += 1
    return slotted.calls


def count_in_a_tensor():
    total.data.add_(1)
    return total.tolist()


def count_with_an_iterator():
    return next(ticks)


def count_after_an_import():
    import stateful_helpers

    return stateful_helpers.count()


def count_by_name():
    return globals()["count"]()


def draw_from_numpy():
    return 100 * (generators[0].random() < 0.2)


def draw_from_random():
    return 100 * (generators[1].random() < 0.2)


def draw_from_torch():
    return 100 * (torch.rand((), generator=generators[2]) < 0.3)


def draw_from_the_global_random():
    return 100 * (random.random() < 0.05)


def draw_from_the_global_numpy():
    return 100 * (np.random.rand() < 0.05)


def read_the_clock():
    return time.time() < 0


def read_the_environment():
    return int(os.environ.get("PHASE", 0))


def read_a_file():
    with open(__file__) as file:  # noqa: PTH123
        return len(file.read(1))


def read_the_phase():
    return phase


def read_a_setting():
    return np.sqrt(settings["scale"])
