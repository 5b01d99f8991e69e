"""Errors that are shown as a few lines, without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

# Other tools' words for ours, in lower case and without underscores.
_SYNONYMS = {
    **dict.fromkeys(("adam", "adamw"), "torchadamw"),
    **dict.fromkeys(("csv", "tsv", "parquet", "excel", "tabular"), "table"),
    **dict.fromkeys(("npy", "npz", "numpy"), "arrays"),
    **dict.fromkeys(("epochs", "numepochs", "numtrainepochs"), "maxepochs"),
    **dict.fromkeys(("warmupsteps", "warmupepochs", "warmupratio", "numwarmupsteps"), "warmup"),
    **{"learningrate": "lr", "wd": "weightdecay", "bs": "batchsize", "dataset": "data"},
    **{"step": "multistep", "steplr": "multistep", "transformer": "gpt"},
}


class RunnerError(Exception):
    """What went wrong, and how to fix it."""

    exit_status = 1

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem}\n{fix.rstrip()}" if fix else problem)


class Fatal(RunnerError):
    """An error that every further job of a sweep would meet too."""


class WriteError(Fatal):
    """A folder that is full or read-only."""


class ConfigError(RunnerError, ValueError):
    """Bad config or input."""

    exit_status = 2


class UnknownKeyError(ConfigError):
    """A key that its owner does not take."""

    def __init__(
        self, key: str, value: object, known: Iterable[str], owner: str = "", hint: str = ""
    ) -> None:
        self.key, self.known, self._value, self._owner = key, sorted(known), value, owner
        section, dot, name = key.rpartition(".")
        fix = hint or suggest(name, self.known, section + dot) or "Remove it. "
        fix += f"The keys are: {', '.join(self.known)}." if self.known else "It takes no keys."
        of_owner = f" of {owner}" if owner else ""
        super().__init__(f"{key}={show(value)} is not a key{of_owner}.", fix)

    def with_hint(self, hint: str) -> "UnknownKeyError":
        return UnknownKeyError(self.key, self._value, self.known, self._owner, hint)

    def __reduce__(self) -> tuple[type[ConfigError], tuple[str]]:
        # Launchers pickle errors between processes.
        return ConfigError, (str(self),)


class FailFast(BaseException):
    """A job failed under sweep.fail_fast. Not an Exception, after which launchers carry on."""


class Stopped(BaseException):
    """SIGINT or SIGTERM ended the work. Not an Exception, which Hydra would catch."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_status = 128 + signal_number


@contextmanager
def refusing_exit() -> Iterator[None]:
    """Around users' code, whose `sys.exit(0)` would end a whole sweep as if all were well."""
    try:
        yield
    except SystemExit as error:
        raise RuntimeError(f"sys.exit({error.code!r}) was called in the run") from error


def same_name(word: str, name: str) -> bool:
    """Apart from case, hyphens and underscores, or as another tool's word for it."""
    return _plain(name) in (_plain(word), _SYNONYMS.get(_plain(word)))


def closest(word: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `word` most likely means: the same name, a near one, or a part of it."""
    names, word = {_plain(name): name for name in candidates}, _plain(word)
    same = [name for name in names if same_name(word, name)]
    parts = [name for name in names if len(name) > 2 and name in word]
    found = same or get_close_matches(word, names, n=1) or sorted(parts, key=len, reverse=True)
    return names[found[0]] if found else None


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def suggest(word: str, candidates: Iterable[str], prefix: str = "") -> str:
    """`Did you mean cosine? `, or nothing."""
    guess = closest(word, candidates)
    return f"Did you mean {prefix}{guess}? " if guess else ""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def show(value: object) -> str:
    """A config value as one would type it."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return f"[{','.join(map(show, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{show(item)}" for key, item in value.items()) + "}"
    return str(value)
