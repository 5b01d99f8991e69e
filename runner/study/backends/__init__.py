"""What trains a study's runs. Each backend takes trials, and yields observations."""

from collections.abc import Sequence
from pkgutil import resolve_name

from runner.base.garbage_collection import importing
from runner.study.backends.base import Backend, TrainFunction

# The first that accepts a study trains it. Those after it are not imported.
BACKENDS = [
    "runner.study.backends.function:FunctionBackend",
    "runner.study.backends.cluster:ClusterBackend",
    "runner.study.backends.command:CommandBackend",
    "runner.study.backends.builtin:BuiltInBackend",
]


def backend_for(words: Sequence[str], train: TrainFunction | None = None) -> type[Backend]:
    kinds: map[type[Backend]] = map(resolve_name, BACKENDS)
    with importing():
        return next(kind for kind in kinds if kind.accepts(words, train))
