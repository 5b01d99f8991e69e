"""The usual names of things in other people's logs and tables."""

import re
from collections.abc import Collection
from functools import cache

from runner.base.metrics import direction

SPLITS = dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "val")
SPLITS |= {"test": "test", "train": "train", "training": "train"}

# Each matches the end of a name's words, joined by `_`.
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
PROGRESS = ("^epoch|^train_epoch", "^step|^steps|global_step")
# In a column of seeds: a row that sums up others.
SUMMARY = "mean|average|avg|median|std|stdev|sd|sem|min|max|total|all"

# As a name's first or last word, each says where or when a run was made, or how it went.
_CIRCUMSTANCE = re.compile(
    "seed|runtime|timestamp|datetime|date|created|updated|duration|seconds|state|status|notes?|tags?"
    "|comments?|description|user|sweep|host|hostname|gpu|device|port|pid|commit|wandb|resume|best"
)
# So does each of these, as a whole name.
_ALONE = re.compile("(local_|global_|node_)rank|(.*_)?global_step|step|epoch|group|time|version")
# As its last word, each may name a run, or a choice: `run_name`, but `activation_name`.
_NAMING = re.compile(
    "name|id|uuid|index|number|time|path|dir|folder|output|out|file|url|checkpoint|job|experiment"
)
_REPEATS = re.compile("(run|trial|repeat|replicate|rep)(_id|_number|_index)?")
_SETTING_OF_A_SCORE = ("weight", "type", "fn", "func", "function", "name", "scale", "coef", "steps")


@cache
def words_of(name: str) -> tuple[str, ...]:
    """Without the section that an export may put before it."""
    words = tuple(re.findall(r"[^\W_]+", name.casefold()))
    sections = ("config", "summary", "params", "metrics", "hparams")
    return words[1:] if len(words) > 1 and words[0] in sections else words


def spelt_like(pattern: str, names: Collection[str]) -> list[str]:
    return [n for n in names if re.search(f"(^|_)({pattern})$", "_".join(words_of(n)))]


def is_bookkeeping(name: str, unique: bool) -> bool:
    """Whether it says which run this is, or where and when, rather than how it was trained.

    `unique` says that most runs have a value of their own for it.
    """
    words = words_of(name)
    if not words or name[0] == "_" or any(map(_CIRCUMSTANCE.fullmatch, (words[0], words[-1]))):
        return True
    whole = "_".join(words)
    named = _NAMING.fullmatch(words[-1]) and (unique or len(words) == 1)
    return bool(named or _ALONE.fullmatch(whole) or _REPEATS.fullmatch(whole))


def is_measured(name: str) -> bool:
    scored = bool(direction(plain_metric(name))) or "/" in plain_metric(name)
    return scored and words_of(name)[-1] not in _SETTING_OF_A_SCORE


@cache
def plain_metric(name: str) -> str:
    """`val/loss` for eval_loss, Loss/validation or val_loss_epoch."""
    words = ["acc" if w == "accuracy" else w for w in words_of(name) if w not in ("epoch", "final")]
    split = next((word for word in words if word in SPLITS), None)
    if split is None or len(words) < 2:
        return "_".join(words) or name
    words.remove(split)
    return f"{SPLITS[split]}/{'_'.join(words)}"


def called(asked: str, names: Collection[str]) -> list[str]:
    """Those that `asked` may mean: itself, else in another case, else in another spelling."""
    exact = [name for name in names if name == asked]
    cased = exact or [name for name in names if words_of(name) == words_of(asked)]
    return cased or [name for name in names if plain_metric(name) == plain_metric(asked)]
