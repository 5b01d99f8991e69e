"""What a study needs from whatever trains its runs."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from runner.analysis.observations import Observation, Trial
from runner.base.code_fingerprint import Fingerprint
from runner.base.errors import ConfigError
from runner.config.overrides import without
from runner.config.sections import LoggerKeys, StudyKeys
from runner.study.space import Space
from runner.study.store import LoggedRun, Plan

T = TypeVar("T")

TrainFunction = Callable[[dict[str, Any]], Any]


class Backend(ExitStack):
    """Making one checks all that can be checked, and writes nothing. Use it in a `with`."""

    # Whether it is our own loop, which runs in the caller's process.
    built_in: ClassVar[bool] = False

    space: Space
    # The user's command, or the name of their function, if that is what trains.
    command: list[str] | None = None
    function: str | None = None
    # How the user spelt the values that a command is given.
    typed: Mapping[str, str] = {}

    def __init__(self, words: Sequence[str], train: TrainFunction | None = None) -> None:
        """`words` are those after `python -m runner study`."""
        super().__init__()
        # None if no command line can repeat the study. A `resume` must ask anew about changed code.
        self.words = None if train else without(words, "study.on_code_change")
        # For each run from `finished_in` that other code trained, the names of what differs.
        self.changed_since_reused: dict[Trial, list[str]] = {}
        # Where runs overlap, `train` calls this when there is nothing to do until one ends.
        self.while_waiting: Callable[[], object] = lambda: None
        # One that `overlaps` puts here how long a run held its worker, before it yields the run.
        self.seconds: dict[Trial, float] = {}

    @property
    def workers(self) -> int:
        """How many runs train at once. It may rise once the first round has begun."""
        return self.space.sweep.workers or 1

    @property
    def overlaps(self) -> bool:
        """Whether `train` returns as soon as a worker has nothing to do, for more to be chosen.

        The runs that are still training are then among those of the next call.
        """
        return False

    def room(self, pending: Collection[Trial]) -> int:
        """How many more runs could start now, beside those that have been asked for."""
        return self.workers - len(pending)

    @staticmethod
    @abstractmethod
    def accepts(words: Sequence[str], train: TrainFunction | None) -> bool: ...

    @abstractmethod
    def open(self) -> None:
        """Lock the study's folder, and start whatever must last until the `with` ends."""

    @abstractmethod
    def train(self, runs: Sequence[LoggedRun]) -> Generator[Observation]:
        """Those of a round's runs that have not finished, each as it ends."""

    @abstractmethod
    def finished_in(self, folders: Sequence[Path]) -> Iterator[Observation]:
        """The finished runs in other folders that are of one of this study's entries."""

    def fingerprint(self) -> Fingerprint:
        """Of the user's code. A backend that has any needs `train_again` too."""
        return {}

    def train_again(self, run: LoggedRun, folder: Path) -> Observation:
        """Train a finished run anew, in an empty folder."""
        raise NotImplementedError

    def move_unfinished_aside(self) -> None:
        """The code or the command has changed, and must not resume from the old one's files."""

    def reread(self, plan: Plan, logged: list[LoggedRun]) -> list[LoggedRun]:
        """The logged runs, with their scores read as new runs' will be."""
        return logged

    def require_same_entries(self, logged: Sequence[LoggedRun]) -> None:
        """Refuse to go on if these runs were trained otherwise than new ones would be."""

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Where torchrun's processes share the study, one does this, and all get its result."""
        return work()

    def wandb_group(self) -> tuple[LoggerKeys, str] | None:
        """If its runs are logged to wandb, their logger's keys and their group."""
        return None


def refuse_command_keys(keys: StudyKeys) -> None:
    for name in ("timeout", "score"):
        if getattr(keys, name):
            raise ConfigError(f"study.{name} is only for a command after --.", "Leave it out.")
