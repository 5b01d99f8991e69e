"""Which keys of our own trainer a study may tune, and what their values mean."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from runner.analysis.study_model.tuned_key import TunedKey
from runner.base.errors import ConfigError, UnknownKeyError, first_line
from runner.config.job import Job
from runner.config.key_roles import Role, keys_with
from runner.config.same_experiment import within
from runner.schedules.units import Duration
from runner.store.results import Result

_SCORING = ("trainer.eval_every", "trainer.max_eval_batches", "trainer.early_stopping")
_LIST_THEM = "List a few values instead, as in {key}=a,b."
# Why a key cannot be tuned, and what to do. The first that holds the key counts.
_REFUSED = [
    (
        keys_with(Role.UPDATE_SIZE | Role.LENGTH),
        "it changes what a run costs, and how many updates it makes",
        f"{_LIST_THEM} Runs that see as many examples are then compared, and others judged apart.",
    ),
    (keys_with(Role.FREE | Role.ROUNDING), "it does not change the score", "Give it one value."),
    (
        (*keys_with(Role.PROBLEM | Role.DATA_RULE), *_SCORING),
        "it changes what a run costs or what its score means",
        _LIST_THEM,
    ),
]


def require_tunable(keys: Sequence[TunedKey]) -> None:
    for key in keys:
        # A model's whole numbers are its sizes. Its others, such as the dropout, cost nothing.
        if within(key.name, ["model"]) and not key.whole:
            continue
        for names, reason, fix in _REFUSED:
            if within(key.name, names):
                problem = f"A study cannot tune {key.name}: {reason}."
                raise ConfigError(problem, fix.format(key=key.name))


@contextmanager
def in_the_middle(keys: Sequence[TunedKey]) -> Iterator[None]:
    """Explains an error about a value that the user never typed."""
    try:
        yield
    except ConfigError as error:
        named = [key.name for key in keys if f"{key.name}=" in first_line(error)]
        if not named or isinstance(error, UnknownKeyError):
            raise
        raise ConfigError(
            f"A study starts in the middle of each interval, and there {first_line(error)}",
            f"Narrow the interval of {' or '.join(named)}.",
        ) from None


def shares_of_the_run(job: Job, keys: Sequence[TunedKey]) -> frozenset[str]:
    """The names of the keys that are durations. `int(interval(a,b))` counts updates instead."""
    shares = [key for key in keys if _duration(job, key.name) and not key.whole]
    for key in shares:
        if key.high > 1:
            raise ConfigError(
                f"The interval of {key.name} goes up to {key.high:g}, but an interval on a "
                "duration is a share of the run.",
                "Write it like interval(0,0.2), or count updates with int(interval(0,500)).",
            )
    return frozenset(key.name for key in shares)


def values_in(
    run: Result, keys: Sequence[TunedKey], length: float
) -> tuple[tuple[str, float], ...]:
    """Those of an earlier run's values that the study could have chosen."""
    # A short run's whole numbers may be durations that were shrunk.
    values = {key.name: _value(run, key) for key in keys if length == 1 or not key.whole}
    return tuple((name, value) for name, value in values.items() if value is not None)


def _value(run: Result, key: TunedKey) -> float | None:
    if duration := _duration(run.job, key.name):
        steps = float(run.experiment.resolved[key.name])
        share = float(duration.amount) if duration.unit == "share" else steps / run.job.updates
        value = steps if key.whole else share
    else:
        try:
            value = float(run.experiment.spelled.get(key.name, ""))
        except ValueError:
            return None
    return key.as_value(value)


def _duration(job: Job, name: str) -> Duration | None:
    path, _, key = name.rpartition(".")
    value = next((each.keys.get(key) for each in job.schedulers if each.part.path == path), None)
    return value if isinstance(value, Duration) else None
