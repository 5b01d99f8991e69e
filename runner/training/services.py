"""What the runs of one command share: wandb, signals, the other processes and the loaded data."""

from dataclasses import dataclass, field

from runner.base import ranks
from runner.base.signals import Stop
from runner.config.job import Job
from runner.data.splits import Data
from runner.records.mirror import Wandb, connection
from runner.training.distributed import connect
from runner.training.loaded import Loaded
from runner.training.processes import Processes


def join() -> Processes:
    return connect() if ranks.world_size() > 1 else Processes()


@dataclass
class Services:
    wandb: Wandb = field(default_factory=connection)
    stop: Stop = field(default_factory=Stop)
    processes: Processes = field(default_factory=join)
    gpu: int = field(default_factory=ranks.local_rank)
    loaded: Loaded = field(default_factory=Loaded)
    # So that a sweep gives each warning once.
    warned: set[str] = field(default_factory=set)

    def stopping(self) -> bool:
        """Whether any process has had a signal."""
        agreed = next(filter(None, self.processes.exchange(self.stop.signal)), None)
        if agreed:
            self.stop.signal = agreed
        return agreed is not None

    def data(self, job: Job) -> Data:
        return self.loaded.data(job)
