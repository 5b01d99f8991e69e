"""Checking every job of a sweep before the first one trains."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from runner import console
from runner.config.comparing import require_known_keys, require_metric_among, sign_of
from runner.config.compose import flags_of, folder_at, make_job
from runner.config.experiment import within
from runner.config.job import Job
from runner.config.overrides import key_of, without
from runner.errors import ConfigError, UnknownKeyError
from runner.schedules.bundle import Schedules
from runner.tasks import logged_by

if TYPE_CHECKING:
    from runner.training.plan import Services


@dataclass
class Planned:
    job: Job
    config: DictConfig
    # Those of the sweep's overrides that this job's options do not have.
    dropped: dict[str, UnknownKeyError] = field(default_factory=dict)
    # None if a user's code raised: the job then fails when its turn comes, and the rest go on.
    examples: int | None = None
    schedules: Schedules | None = None
    # The step that it branches from, or 0.
    origin: int = 0
    durations: str = ""
    warnings: list[str] = field(default_factory=list)

    @property
    def updates(self) -> int:
        return self.schedules.main.end - self.origin if self.schedules else 0

    @cached_property
    def resolved(self) -> dict[str, str]:
        return self.job.experiment(self.examples).resolved

    @property
    def identity(self) -> str:
        return json.dumps(self.resolved, sort_keys=True)


class Planner:
    def __init__(self, context: HydraContext, master: DictConfig, elsewhere: bool = False) -> None:
        """`elsewhere` says that the jobs may run on other machines, with other devices."""
        self._context, self._master, self._elsewhere = context, master, elsewhere
        self.folder = folder_at(master, "hydra.sweep.dir")

    @property
    def solitary(self) -> str | None:
        """The setting of Hydra's that works on one job at a time, if one is on."""
        keys = ("hydra.callbacks", "hydra.job.chdir", "hydra.output_subdir")
        return next((f"{k} is set" for k in keys if OmegaConf.select(self._master, k)), None)

    def read(self, jobs: Sequence[Sequence[str]]) -> list[Planned]:
        """Compose each job, and find the mistakes that need neither data nor torch."""
        planned = [self._compose(list(overrides), {}) for overrides in jobs]
        self._require_some_owner(planned)
        settings = planned[0].job.settings
        sign_of(settings.compare)
        known = {key for one in planned for key in one.job.experiment(None).resolved}
        require_known_keys(settings.compare, known)
        if all(
            one.job.settings.task.built_in and not one.job.settings.callbacks for one in planned
        ):
            tasks = {one.job.settings.task.name for one in planned}
            require_metric_among(settings.compare, {n for task in tasks for n in logged_by(task)})
        return planned

    def check(
        self, planned: list[Planned], services: "Services", strict: bool = False
    ) -> list[Planned]:
        """Find the other mistakes, and how long each job is. `strict` raises users' exceptions."""
        checked = [self._check(one, services, strict) for one in planned]
        self._require_some_owner(checked)
        return checked

    def number(self, one: Planned, number: int) -> Planned:
        """The job in its own folder."""
        with open_dict(one.config):
            one.config.hydra.job.id = one.config.hydra.job.num = number
        folder = folder_at(one.config, "hydra.sweep.dir", "hydra.sweep.subdir")
        if any("${hydra" in formula for formula in one.job.origin.formulas.values()):
            return replace(one, job=make_job(one.config, flags_of(self._context), folder))
        origin = replace(one.job.origin, folder=str(folder))
        return replace(one, job=replace(one.job, folder=folder, origin=origin))

    def _require_some_owner(self, planned: Sequence[Planned]) -> None:
        """A key applies to the options that have it, and is a mistake only if none does."""
        kept = {key_of(override) for one in planned for override in one.job.origin.overrides}
        typed = set(map(key_of, self._master.hydra.overrides.task._iter_ex(resolve=False)))
        for one in planned:
            for key, error in one.dropped.items():
                # A preset's key may lose its options when the user narrows that preset's sweep.
                narrowed = key not in typed and key.partition(".")[0] in typed
                if key not in kept and not narrowed:
                    raise error

    def _compose(self, overrides: list[str], dropped: dict[str, UnknownKeyError]) -> Planned:
        config = self._context.config_loader.load_sweep_config(self._master, overrides)
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = 0
        try:
            job = make_job(config, flags_of(self._context), self.folder / "0")
        except UnknownKeyError as error:
            return self._without(overrides, dropped, error)
        except ConfigError as error:
            raise _in_job(error, overrides) from None
        return Planned(job, config, dropped)

    def _without(
        self, overrides: list[str], dropped: dict[str, UnknownKeyError], error: UnknownKeyError
    ) -> Planned:
        keys = [key for key in map(key_of, overrides) if within(key, [error.key])]
        if not keys:
            raise error
        return self._compose(without(overrides, *keys), dropped | dict.fromkeys(keys, error))

    def _check(self, one: Planned, services: "Services", strict: bool) -> Planned:
        from runner.training.assembly import build_model
        from runner.training.branch import find_parent
        from runner.training.grouping import sort_parameters
        from runner.training.plan import plan_run

        settings, overrides = one.job.settings, one.job.origin.overrides
        try:
            here = replace(settings, trainer=replace(settings.trainer, device="cpu"))
            plan = plan_run(
                replace(one.job, settings=here) if self._elsewhere else one.job, services
            )
            if settings.model.built_in:
                sort_parameters(settings.param_groups, build_model(settings, plan.data))
            parent = find_parent(plan) if settings.branch_from else None
        except UnknownKeyError as error:
            return self._check(self._without(overrides, one.dropped, error), services, strict)
        except ConfigError as error:
            raise _in_job(error, overrides) from None
        except Exception:
            if strict:
                raise
            return one
        return replace(
            one,
            examples=plan.timeline.examples,
            schedules=plan.schedules,
            origin=parent.step if parent else 0,
            durations=plan.durations(),
            warnings=plan.warnings + (parent.warnings if parent else []),
        )


def distinct(planned: Sequence[Planned]) -> list[Planned]:
    first: dict[str, Planned] = {}
    for one in planned:
        first.setdefault(one.identity, one)
    return list(first.values())


def named(planned: Sequence[Planned], group: str) -> list[Planned]:
    """Name each job by the overrides that set it apart, like `cosine optimizer.lr=0.1 seed=2`."""
    shared = set.intersection(*(set(one.job.origin.overrides) for one in planned))
    result = []
    for one in planned:
        job = one.job
        words = [word.lstrip("+") for word in job.origin.overrides if word not in shared]
        words = [w.partition("=")[2] if key_of(w) in job.origin.choices else w for w in words]
        name = " ".join(words) or job.option(job.settings.scheduler.part)
        result.append(replace(one, job=replace(job, name=name, group=group)))
    return result


def overview(planned: Sequence[Planned], asked: int) -> str:
    updates = sum(one.updates for one in planned)
    text = f"{console.count(len(planned), 'run')}, {console.count(updates, 'update')}"
    if asked > len(planned):
        text += f" (of {asked:,} jobs, {asked - len(planned):,} repeat another's experiment)"
    return text


def warn_once(planned: Sequence[Planned]) -> None:
    """Leave out a warning that a swept key has no effect, unless it has none in any job."""
    for warning in dict.fromkeys(w for one in planned for w in one.warnings):
        typed, idle, _ = warning.partition(" has no effect:")
        having = [p for p in planned if typed in [o.lstrip("+") for o in p.job.origin.overrides]]
        if not idle or all(warning in one.warnings for one in having):
            console.warn(warning)


def _in_job(error: ConfigError, overrides: Sequence[str]) -> ConfigError:
    return ConfigError(str(error), f"In the job: {' '.join(overrides)}" if overrides else "")
