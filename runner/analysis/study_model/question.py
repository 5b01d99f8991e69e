"""What a study is asked."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from runner.analysis.observations import Trial
from runner.analysis.study_model.target import Target
from runner.analysis.study_model.tuned_key import TunedKey

DEFAULT_SHORTEST = 0.0625


def usual_budget(keys: Iterable[int]) -> int:
    """In full-length runs, given how many tuned keys each entry has."""
    return sum(25 + 15 * count for count in keys)


def typical_cost(keys: Iterable[int]) -> int:
    """What a decision has cost on our problems, where short runs could be trusted."""
    return sum(6 + 4 * count for count in keys)


@dataclass(frozen=True)
class Question:
    # For each entry, the rate that its search starts from, or None if it has none to tune.
    starts: list[float | None]
    # In full-length runs.
    budget: float
    # 1 if a lower score is better, else -1.
    sign: int = 1
    # None is twice the seeds' standard deviation. If `relative`, it is a share of the best score.
    margin: float | None = None
    relative: bool = False
    lr_range: tuple[float, float] | None = None
    # The first seed.
    seed: int = 0
    # For each entry, its shortest run as a share of the full length. None is the default for all.
    shortest: list[float] | None = None
    # False for a script that takes no seed, where a repeated run would tell nothing new.
    seeded: bool = True
    # A round holds at least this many runs, if the budget allows.
    workers: int = 1
    # What is tuned beside the rate, and for each entry the names of those keys that it has.
    keys: tuple[TunedKey, ...] = ()
    entry_keys: list[tuple[str, ...]] | None = None
    # What a forecast is for, the length first. A "full" run is then the largest allowed.
    targets: tuple[Target, ...] = ()

    @property
    def entries(self) -> range:
        return range(len(self.starts))

    def lengths(self, entry: int) -> list[float]:
        """The lengths that the entry may be run at, shortest first, about a factor of 4 apart."""
        shortest = DEFAULT_SHORTEST if self.shortest is None else self.shortest[entry]
        if shortest >= 1 or self.starts[entry] is None:
            return [1.0]
        middle = [0.25] if shortest <= 0.125 else []
        for target in (each for each in self.targets if each.is_length):
            # A forecast needs three, so that it can be checked.
            return sorted(set(map(target.runnable, [shortest, *(middle or [shortest**0.5]), 1.0])))
        return [shortest, *middle, 1.0]

    def has(self, entry: int) -> list[bool]:
        """For each of the keys, whether the entry has it."""
        return [self.entry_keys is None or key.name in self.entry_keys[entry] for key in self.keys]

    @cached_property
    def middle(self) -> list[float]:
        """The places of the keys while the rate is scanned."""
        return [key.place(key.value(0.5)) for key in self.keys]

    def places(self, trial: Trial) -> list[float]:
        """A key that the entry does not have counts as in the middle."""
        values, each = dict(trial.tuned), zip(self.keys, self.middle, strict=True)
        return [key.place(values[key.name]) if key.name in values else at for key, at in each]

    def values(self, entry: int, places: Iterable[float]) -> tuple[tuple[str, float], ...]:
        """As a trial holds them."""
        each = zip(self.keys, places, self.has(entry), strict=True)
        return tuple((key.name, key.value(place)) for key, place, has in each if has)
