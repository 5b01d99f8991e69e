"""What a study is asked."""

from dataclasses import dataclass

DEFAULT_SHORTEST = 0.0625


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

    @property
    def entries(self) -> range:
        return range(len(self.starts))

    def lengths(self, entry: int) -> list[float]:
        """The lengths that the entry may be run at, shortest first, about a factor of 4 apart."""
        shortest = DEFAULT_SHORTEST if self.shortest is None else self.shortest[entry]
        if shortest >= 1 or self.starts[entry] is None:
            return [1.0]
        return [shortest, 0.25, 1.0] if shortest <= 0.125 else [shortest, 1.0]
