"""`trainer.stop_if_dead`: telling that a run has stopped learning for good.

The loss alone cannot tell. An MLP whose loss has been a thousand times its start for half of the
run often recovers as its rate decays, and a plateau at the starting loss may end in a late drop.
Both still pass gradients through the whole network. A network whose units have died does not.
"""

import math
from dataclasses import dataclass

# The rule is applied to windows of updates: this share of the run, and at least this many.
_WINDOW_SHARE, _SHORTEST_WINDOW = 0.1, 100
# Losses that differ by less than this share count as equal.
_TOLERANCE = 0.02
# A gradient has collapsed if it has fewer non-zero entries than this share of the most it had.
_COLLAPSED = 0.1


@dataclass
class DeadRunDetector:
    """Its fields go into a checkpoint, so a resumed run ends at the same step."""

    first_loss: float | None = None
    highest_lr: float = 0.0
    most_nonzero: float = 0.0
    # The window so far: its number of updates, and the sum of the losses in each half.
    updates: int = 0
    first_half: float = 0.0
    second_half: float = 0.0

    def see(self, loss: float, nonzero: float, lr: float, in_warmup: bool, length: int) -> bool:
        """Take in one update of a run of `length` updates, and say whether the run is dead.

        `nonzero` is the share of the gradient's entries that are not exactly zero.
        """
        if self.first_loss is None:
            self.first_loss = loss
        # A new highest rate is a warmup too, as in torch's schedulers, which do not declare one.
        warming = in_warmup or lr > self.highest_lr
        self.highest_lr = max(self.highest_lr, lr)
        self.most_nonzero = max(self.most_nonzero, nonzero)
        if warming or nonzero >= _COLLAPSED * self.most_nonzero:
            self._start_window()
            return False

        half = math.ceil(max(_SHORTEST_WINDOW, _WINDOW_SHARE * length) / 2)
        self.updates += 1
        if self.updates <= half:
            self.first_half += loss
        else:
            self.second_half += loss
        if self.updates < 2 * half:
            return False

        earlier, later = self.first_half / half, self.second_half / half
        self._start_window()
        flat = abs(later - earlier) <= _TOLERANCE * abs(earlier)
        return flat and later >= self.first_loss - _TOLERANCE * abs(self.first_loss)

    def _start_window(self) -> None:
        self.updates, self.first_half, self.second_half = 0, 0.0, 0.0
