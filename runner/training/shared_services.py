"""What the runs of one command share: wandb, signals, the other processes and the loaded data."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from runner.base import ranks
from runner.base.signals import Stop
from runner.config.job import Job
from runner.data.splits import Data
from runner.store.code_changes import UserCode
from runner.tracking.wandb_logger import Wandb, connection
from runner.training.data_cache import DataCache
from runner.training.distributed.process_group import Processes
from runner.training.distributed.torchrun import connect

_SECONDS_BETWEEN_ANSWERS = 0.5


def join_processes() -> Processes:
    return connect() if ranks.world_size() > 1 else Processes()


@dataclass
class Services:
    wandb: Wandb = field(default_factory=connection)
    stop: Stop = field(default_factory=Stop)
    processes: Processes = field(default_factory=join_processes)
    gpu: int = field(default_factory=ranks.local_rank)
    data_cache: DataCache = field(default_factory=DataCache)
    user_code: UserCode = field(default_factory=UserCode)
    # The warnings given so far, so that a sweep gives each only once.
    warned: set[str] = field(default_factory=set)
    # The configs of the models that were built as a check, which takes seconds for a large one.
    checked_models: set[str] = field(default_factory=set)

    def stopping(self) -> bool:
        """Whether any process has had a signal."""
        agreed = next(filter(None, self.processes.all_gather(self.stop.signal)), None)
        if agreed:
            self.stop.signal = agreed
        return agreed is not None

    def throttled_stopping(self) -> Callable[[], bool]:
        """Like `stopping`, but cheap enough for every update: ranks confer only twice a second."""
        calls, every, asked_at = 0, 1, -math.inf

        def ask() -> bool:
            nonlocal calls, every, asked_at
            if (calls := calls + 1) < every:
                return False
            now = time.monotonic()
            fitting = int(calls * _SECONDS_BETWEEN_ANSWERS / (now - asked_at + 1e-9))
            # Rank 0's pace, since all must ask at the same update.
            every = self.processes.all_gather(min(fitting, 2 * calls))[0]
            calls, asked_at = 0, now
            if stopping := self.stopping():
                every, asked_at = 0, -math.inf
            return stopping

        return ask if self.processes.size > 1 else self.stopping

    def data(self, job: Job) -> Data:
        return self.data_cache.data(job)
