"""Which runs are alike enough to train together."""

import json
from collections.abc import Mapping
from operator import attrgetter

from runner.config.job import Job
from runner.config.key_roles import Role, keys_with
from runner.config.param_groups import LAYER_DECAY, traits
from runner.config.same_experiment import experiment_of, within


def family_of(job: Job, resolved: Mapping[str, str], free: tuple[str, ...]) -> str:
    """Equal for jobs that differ only in the `free` keys. `resolved` is of its experiment."""
    fixed = {key: value for key, value in resolved.items() if not within(key, free)}
    how = attrgetter(*keys_with(Role.ROUNDING), "trainer.save", "trainer.num_workers")(job)
    how += (job.config.get("metrics"),)
    # What an optimizer's state holds, and in which order.
    how += (list(job.param_groups), not job.layer_decay, job.trainer.ema is None)
    return json.dumps([fixed, how], sort_keys=True)


def free_in_a_stack(job: Job) -> tuple[str, ...]:
    """The keys that may differ among the runs of a stack."""
    free = [*keys_with(Role.SCHEDULE), "seed", "trainer.clip_grad_norm", "trainer.ema"]
    free += ["trainer.ema_bias_correction", f"param_groups.{LAYER_DECAY}.factor"]
    for group in job.param_groups.values():
        free += [f"{group.path}.{key}" for key in ("lr", "weight_decay", "scheduler")]
    for part in job.optimizers:
        free += [f"{part.path}.{key}" for key in traits(part).per_row or ("lr",)]
    return tuple(free)


def stack_family(job: Job) -> str:
    return family_of(job, experiment_of(job).resolved, free_in_a_stack(job))
