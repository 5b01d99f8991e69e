"""What the eager engine and the loop need from the processes that share a run."""

from collections.abc import Sequence

import torch

from runner.metrics import Totals


class Processes:
    """One process on its own."""

    rank = 0

    def share(self, positions: torch.Tensor) -> torch.Tensor:
        """This process's part of some examples."""
        return positions

    def sum(self, totals: Totals) -> Totals:
        return totals

    def average_gradients(self, parameters: Sequence[torch.Tensor], share: float) -> None:
        """Make each gradient the mean over all processes, of whose items this one has `share`."""

    def agree(self, stop: bool) -> bool:
        """Whether any process wants to stop."""
        return stop
