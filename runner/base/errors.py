"""Errors that are shown as a few lines, without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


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
        self, key: str, value: object, known: Iterable[str], owner: str = "", meant: str = ""
    ) -> None:
        prefix, dot, name = key.rpartition(".")
        names = sorted(known)
        if not meant and (guess := closest(name, names)):
            meant = prefix + dot + guess
        fix = f"Did you mean {meant}? " if meant else "Remove it. "
        fix += f"The keys are: {', '.join(names)}." if names else "It takes no keys."
        of_owner = f" of {owner}" if owner else ""
        super().__init__(f"{key}={show(value)} is not a key{of_owner}.", fix)
        self.key = key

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


def closest(word: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `word` is most likely a misspelling of."""
    return next(iter(get_close_matches(word, list(candidates), n=1)), None)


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
