"""Which keys define an experiment, and which may differ between runs that belong together.

Keys are of three kinds. Free ones (logging, checkpoints, loader workers) change no result.
Rounding ones (the device, how an update's examples are split) change only its last digits.
All others are the experiment.
"""

from enum import Flag, auto


class Role(Flag):
    FREE = auto()
    ROUNDING = auto()
    # Keys that count only through their product, the examples in an update.
    UPDATE_SIZE = auto()
    # Keys that count only through the number of updates that they give.
    LENGTH = auto()
    # Runs that differ in it are not ranked together.
    PROBLEM = auto()
    # It may differ among runs that train together.
    SCHEDULE = auto()
    # A branch may change it. All else decides what the weights, the optimizer's state or the
    # place in the data mean.
    BRANCH = auto()
    # It says how the data is read or split. Where that matters, the data's fingerprint differs,
    # so the key itself is no part of the experiment.
    DATA_RULE = auto()


# This and `processes` are no config keys, but belong to the experiment.
EXAMPLES = "training examples"
# Added to the experiment of runs whose equal keys gave different data.
FINGERPRINT = "data.fingerprint"

# A section's row holds for all its keys. A key with no row belongs to the experiment.
_TABLE = {
    Role.FREE: (
        *("logger", "sweep", "compare", "study", "limits", "trainer.checkpoint_every"),
        *("trainer.keep_checkpoints", "trainer.save", "trainer.num_workers", "metrics"),
        # It only spares the rest of a run that has failed.
        "trainer.stop_if_dead",
        "trainer.allow_code_change",
    ),
    Role.ROUNDING: (
        *("trainer.device", "trainer.parallel", "trainer.compile", "trainer.tf32"),
        "trainer.deterministic",
    ),
    Role.ROUNDING | Role.UPDATE_SIZE: ("trainer.batch_size", "trainer.gradient_accumulation_steps"),
    Role.UPDATE_SIZE: ("processes",),
    Role.LENGTH | Role.SCHEDULE | Role.BRANCH: ("trainer.max_epochs", "trainer.max_steps"),
    Role.SCHEDULE | Role.BRANCH: ("scheduler", "lr_scale", "trainer.eval_every"),
    Role.BRANCH: (
        *("optimizer", "callbacks", "branch_from", "trainer.max_eval_batches"),
        *("trainer.clip_grad_norm", "trainer.precision", "trainer.select"),
        *("trainer.early_stopping", "trainer.monitor", "trainer.monitor_mode"),
    ),
    Role.DATA_RULE: ("trainer.group_duplicates", "task.void_is_class", "data.version"),
    Role.PROBLEM: (
        *("data", "model", "task", "trainer.val_fraction", "trainer.test_fraction", EXAMPLES),
    ),
}


def keys_with(role: Role) -> tuple[str, ...]:
    """The keys that have this role, or any of these."""
    return tuple(key for roles, keys in _TABLE.items() if roles & role for key in keys)
