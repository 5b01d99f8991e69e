"""The usual names of metrics and keys in other trainers' logs and tables."""

import re
from collections.abc import Collection
from functools import cache

from runner.base.metrics import direction, name_words

SPLITS = dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "val")
SPLITS |= {"test": "test", "train": "train", "training": "train"}

# Patterns for `names_ending_in`.
RATE = "(?<!min_)(?<!warmup_)(?<!end_)(?<!final_)(?<!start_)(?<!last_)(lr|learning_?rate)"
RATE += "|lr_(max|peak|base|init)|lr0"
SEED = "seed|seed_everything|random_state"
ENTRY = "(sched|schedule|scheduler|opt|optim|optimi[sz]er)(_type|_name|_target|_class_path)?"
ENTRY += "|entry|label|method|variant"
# Runs that differ in these are not ranked together.
SETTING = "(model|arch|architecture|data|dataset|task)(_name|_name_or_path)?"
SETTING += "|^(trainer_)?(max_|num_|n_|total_)?(train_)?epochs|max_(steps|iters|epoch)"
BATCH = "batch(_?size)?|bsz?|accum\\w*|world_size|devices"
STATE = "^state|^status"
NAME = "^name|^run|run_name"
# How far a run got. The first that a table has is used.
PROGRESS = (
    "^((train|last|current|final|stopped|user_attrs)_)?epoch|epochs_(run|trained|completed|done)",
    "^((train|last|current|final|user_attrs)_)?step|^steps|global_step|steps_(run|trained|done)",
    "^(training_)?iter(ation)?s?|timesteps_total|^(num_)?updates|(tokens|samples|examples)_seen",
)
# In place of a seed, these mark a row that sums up others.
SUMMARY = "mean|average|avg|median|std|stdev|sd|sem|min|max|total|all"

# As a name's first or last word, each says where or when a run was made, or how it went.
_BOOKKEEPING_WORD = re.compile(
    "seed|runtime|timestamp|datetime|date|created|updated|duration|seconds|state|status|notes?|tags?"
    "|comments?|description|user|sweep|host|hostname|gpu|device|port|pid|commit|wandb|resume|best"
)
# So does each of these, as a whole name.
_BOOKKEEPING_NAME = re.compile(
    "(local_|global_|node_)rank|(.*_)?global_step|step|epoch|group|time|version"
    "|training_iteration|iterations_since_restore|done|node_ip"
)
# As its last word, each may name a run, or a choice: `run_name`, but `activation_name`.
_IDENTIFIER = re.compile(
    "name|id|uuid|index|number|time|path|dir|folder|output|out|file|url|checkpoint|job|experiment"
)
_REPEAT_NUMBER = re.compile("(run|trial|repeat|replicate|rep)(_id|_number|_index)?")
# As its last word, each makes a metric's name a key: `loss_weight`.
_KEY_SUFFIXES = ("weight", "type", "fn", "func", "function", "name", "scale", "coef", "steps")


@cache
def split_words(name: str) -> tuple[str, ...]:
    """In lower case, and without a prefix that exports add: `config/LR` gives `lr`."""
    words = tuple(name_words(name))
    sections = ("config", "summary", "params", "metrics", "hparams")
    return words[1:] if len(words) > 1 and words[0] in sections else words


def names_ending_in(pattern: str, names: Collection[str]) -> list[str]:
    """Those whose last words, joined by `_`, match the pattern."""
    return [n for n in names if re.search(f"(^|_)({pattern})$", "_".join(split_words(n)))]


def is_bookkeeping(name: str, unique: bool) -> bool:
    """Whether it says which run this is, or where and when, rather than how it was trained.

    `unique` says that most runs have a value of their own for it.
    """
    words = split_words(name)
    if not words or name[0] == "_" or any(map(_BOOKKEEPING_WORD.fullmatch, (words[0], words[-1]))):
        return True
    whole = "_".join(words)
    named = _IDENTIFIER.fullmatch(words[-1]) and (unique or len(words) == 1)
    return bool(named or _BOOKKEEPING_NAME.fullmatch(whole) or _REPEAT_NUMBER.fullmatch(whole))


@cache
def is_logged_in_training(name: str) -> bool:
    return not is_bookkeeping(name, unique=False) and not standard_name(name).startswith("test/")


def is_metric(name: str) -> bool:
    scored = any(map(direction, split_words(name))) or "/" in standard_name(name)
    return scored and split_words(name)[-1] not in _KEY_SUFFIXES


@cache
def standard_name(name: str) -> str:
    """`val/loss` for eval_loss, Loss/validation or val_loss_epoch."""
    words = [
        "acc" if w == "accuracy" else w for w in split_words(name) if w not in ("epoch", "final")
    ]
    split = next((word for word in words if word in SPLITS), None)
    if split is None or len(words) < 2:
        return "_".join(words) or name
    words.remove(split)
    return f"{SPLITS[split]}/{'_'.join(words)}"


def matching_names(asked: str, names: Collection[str]) -> list[str]:
    """The names that `asked` may mean: exactly, else in any case, else in any spelling."""
    exact = [name for name in names if name == asked]
    cased = exact or [name for name in names if split_words(name) == split_words(asked)]
    return cased or [name for name in names if standard_name(name) == standard_name(asked)]
