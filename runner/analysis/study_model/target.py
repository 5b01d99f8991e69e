"""The run that a forecast is for, which is longer or larger than any that can be trained."""

import math
import re
from dataclasses import dataclass

from runner.analysis.observations import Trial
from runner.base.errors import ConfigError

# How many times the longest run, and the largest model, a target may be.
_FURTHEST_LENGTH, _FURTHEST_SIZE = 32, 16
# Up to so many passes, repeated data is nearly as good as new data (Muennighoff et al., "Scaling
# Data-Constrained Language Models", 2023).
FEW_PASSES = 4


def counts_training(key: str) -> bool:
    """Whether, by its name, the key is the length of a run rather than a size."""
    units = "steps?|epochs?|episodes|iter(ation)?s?|updates|tokens|samples|examples|duration|budget"
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key.rpartition(".")[2]).lower()
    return bool(re.search(rf"({units})(?![a-z])|^((run|train\w*)[-_ ])?length$", name))


@dataclass(frozen=True)
class Target:
    """Along one key: the length of a run, or a size such as a model's width."""

    key: str
    is_length: bool
    # In the key's own unit: the target's value, and the largest that a run has.
    value: float
    largest: float
    # For a size, all the values that runs may have, rising.
    sizes: tuple[float, ...] = ()
    # How often the target goes through its data, if that is known.
    passes: float | None = None
    # Whether lengths must be whole numbers of a unit that may be coarse, such as epochs.
    whole: bool = False

    @property
    def ratio(self) -> float:
        return self.value / self.largest

    @property
    def many_passes(self) -> bool:
        return (self.passes or 0) > FEW_PASSES

    def share(self, trial: Trial) -> float | None:
        """How far along this key the run is, if it is as large as it may be in the other."""
        own, other = (trial.length, trial.size) if self.is_length else (trial.size, trial.length)
        return own if other == 1 else None

    def runnable(self, share: float) -> float:
        """The nearest share of the longest run that can be trained."""
        return max(1, round(share * self.largest)) / self.largest if self.whole else share

    def size(self, share: float) -> float:
        """The value that is this share of the largest."""
        near = (size for size in self.sizes if math.isclose(size / self.largest, share))
        return next(near, share * self.largest)

    def require_in_reach(self, fix: str) -> None:
        if re.search(r"batch|(?<![a-z])bsz?(?![a-z])", self.key.lower()):
            raise ConfigError(
                f"A forecast holds for one batch size, so it cannot follow {self.key}.",
                "Use a length, or a size of the model.",
            )
        furthest = _FURTHEST_LENGTH if self.is_length else _FURTHEST_SIZE
        if round(self.ratio, 6) > furthest:
            largest = "the longest run" if self.is_length else f"the largest {self.key}"
            raise ConfigError(
                f"The target is {self.ratio:.3g} times {largest}, and a forecast reaches at most "
                f"{furthest} times.",
                fix,
            )
