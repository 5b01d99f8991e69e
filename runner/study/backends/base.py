"""What a study needs from whatever trains its runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from runner.analysis.answer import Trial
from runner.analysis.findings import Contender
from runner.base.errors import ConfigError
from runner.config.sections import CompareKeys, StudyKeys

T = TypeVar("T")


class Ending(NamedTuple):
    # `completed`, `diverged`, `failed` or `refused`.
    status: str
    metrics: Mapping[str, float | None]
    # From the study's folder.
    folder: str | None = None
    error: str | None = None


class Trainer(ExitStack):
    """Making one checks all that can be checked, and writes nothing. Use it in a `with`."""

    folder: Path
    keys: StudyKeys
    compare: CompareKeys
    contenders: list[Contender]
    # The first of the tuning's seeds.
    seed: int
    # The models, data and budgets, as far as they are known.
    subject: dict[str, list[Any]]
    # The words after `python -m runner study`, if a command can repeat it.
    words: list[str] | None = None
    # The user's command, or the name of their function, if that is what trains.
    command: list[str] | None = None
    function: str | None = None
    # The keys that it passes to every run.
    fixed: Mapping[str, Any] = {}
    # How the user spelt their values.
    typed: Mapping[str, str] = {}

    def may_start_over(self) -> bool:
        """Whether the folder's study has nothing to lose, so that another may take its place."""
        return False

    def claim(self) -> None:
        """Lock the folder, until the `with` ends."""
        raise NotImplementedError

    def earlier(self, folders: Sequence[Path]) -> Iterator[tuple[Trial, Ending]]:
        """The finished runs in these folders that are of one of the entries."""
        raise NotImplementedError

    def train(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, Ending]]:
        """Each as it ends. One that has finished before is not trained again."""
        raise NotImplementedError

    def lead(self, work: Callable[[], T]) -> T:
        """Where several processes share the study, only the first does this work."""
        return work()

    def mirror(self, send: Callable[..., Any]) -> None:
        """If its runs are in wandb, call `send` with their logger's keys and their group."""


def refuse_swept(swept: Sequence[str], rate_key: str) -> None:
    for key in swept:
        if key in (rate_key, "lr_scale", "seed"):
            raise ConfigError(
                f"{key} is swept, but a study chooses its own rates and seeds.",
                "Give it one value, to start from. study.lr_range=[low,high] limits the rates, and "
                "study.max_runs the runs.",
            )


def refuse_timeout(keys: StudyKeys) -> None:
    if keys.timeout:
        raise ConfigError(
            "study.timeout is for a command after --: nothing else can be killed.", "Leave it out."
        )
