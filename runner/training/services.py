"""What the runs of one command share: wandb, signals, the other processes and the loaded data."""

import json
from dataclasses import dataclass, field

from runner.base import ranks
from runner.base.seeding import reseed
from runner.base.signals import Stop
from runner.config.job import Job
from runner.data.splits import Data, make_splits
from runner.records.mirror import Wandb, connection
from runner.schema import targets
from runner.tasks import classification
from runner.training.distributed import connect
from runner.training.processes import Processes


def join() -> Processes:
    return connect() if ranks.world_size() > 1 else Processes()


@dataclass
class Services:
    wandb: Wandb = field(default_factory=connection)
    stop: Stop = field(default_factory=Stop)
    processes: Processes = field(default_factory=join)
    gpu: int = field(default_factory=ranks.local_rank)
    # The latest only: two data sets may not fit in memory.
    _data: tuple[str, Data] | None = None

    def stopping(self) -> bool:
        """Whether any process has had a signal."""
        agreed = next(filter(None, self.processes.exchange(self.stop.signal)), None)
        if agreed:
            self.stop.signal = agreed
        return agreed is not None

    def data(self, job: Job) -> Data:
        fractions = job.trainer.val_fraction, job.trainer.test_fraction
        # Built-in data numbers its classes only for a task that has classes.
        supplied = {}
        if job.data.built_in and "classify" in (targets.parameters(job.data) or {}):
            supplied["classify"] = job.task.built_in is classification
        key = json.dumps([job.data.target, job.data.keys, fractions, supplied], default=str)
        if self._data is None or self._data[0] != key:
            self._data = None
            # Not from the run's seed: data that is generated must be the same for every run.
            reseed("data")
            returned = targets.bind(job.data, **supplied)()
            self._data = key, make_splits(returned, job.data.target, *fractions)
        return self._data[1]
