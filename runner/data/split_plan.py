"""One pass over the data: which rows go to which split, and a hash of all of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import TensorDataset

from runner.base.errors import ConfigError
from runner.base.seeding import permutation
from runner.data import repeated_text
from runner.data.array_datasets import InMemoryDataset, MemoryMappedDataset
from runner.data.array_hashing import Hashes, as_array, is_among
from runner.data.builtin.text import TokenWindows
from runner.data.hashing import hash_attributes, hash_dataset, hash_value, is_random
from runner.data.hold_out import Rows, duplicate_groups, held_out_size, hold_out, possible_copies

# Rows of more inputs than this are not equal by chance.
_MAX_CHANCE_COLUMNS = 64


@dataclass(frozen=True)
class SplitPlan:
    """A sweep makes it once, and passes it to its workers."""

    # The length of the dataset that the target returned as `train`.
    size: int
    # The rows of it that stay in train, and those of each split that is held out.
    rows: dict[str, Rows]
    digest: str
    warnings: list[str]


def plan_splits(
    parts: Mapping[str, Any],
    streams: Mapping[str, Any],
    fractions: Mapping[str, float],
    group_duplicates: bool,
) -> SplitPlan:
    """`parts` are the target's datasets, with only the first items of those that are `streams`."""
    size, plain = len(parts["train"]), parts.get("train_eval", parts["train"])
    fractions = {name: share for name, share in fractions.items() if share and name not in parts}
    _require_rows_left(size, fractions)
    datasets = {"train": plain} | {name: parts[name] for name in ("test", "val") if name in parts}
    hashes = {name: hash_dataset(dataset) for name, dataset in datasets.items()}
    warnings: list[str] = []
    suspects = possible_copies(hashes["train"].rows)
    if isinstance(plain, TokenWindows):
        # Neighbouring windows of a text are alike, so its end is held out.
        rows = hold_out(np.arange(size)[::-1], fractions)
        if fractions:
            rows["train"], warnings = _without_repeated_text(plain, rows["train"], group_duplicates)
    else:
        groups = None
        if group_duplicates and fractions:
            groups = duplicate_groups(hashes["train"].rows, suspects, _input_columns(plain))
        rows = hold_out(permutation(size, "held out").numpy(), fractions, groups=groups)

    for name in (name for name in ("test", "val") if name in parts or name in rows):
        given = name in parts
        source, own = (name, np.arange(len(parts[name]))) if given else ("train", rows[name])
        if is_random(datasets[source], own):
            warnings.append(
                f"Reading a {name} item twice gave different values, as augmentation would. Its "
                f"noise is held fixed. Return '{name if given else 'train_eval'}' without it."
            )
        if not isinstance(plain, TokenWindows) and (len(suspects) or given):
            trained = rows["train"] if given else suspects[is_among(suspects, rows["train"])]
            train = hashes["train"].rows[trained]
            warnings += _overlap_warning(name, hashes[source].rows[own], train)
    wholes = [each.whole for each in hashes.values()]
    digest = hash_value([wholes, rows, list(map(hash_attributes, streams.values()))])
    return SplitPlan(size, rows, f"{digest:016x}", warnings)


def _require_rows_left(size: int, fractions: Mapping[str, float]) -> None:
    left = size
    for name, fraction in fractions.items():
        left -= held_out_size(fraction, size)
        if left <= 0:
            raise ConfigError(
                f"trainer.{name}_fraction={fraction} leaves none of the {size:,} "
                "examples to train on.",
                f"Lower it, or hold none out (trainer.{name}_fraction=0).",
            )


def _input_columns(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, InMemoryDataset | MemoryMappedDataset | TensorDataset):
        inputs = dataset.tensors[0].reshape(len(dataset), -1)
        if inputs.shape[1] <= _MAX_CHANCE_COLUMNS:
            yield from as_array(inputs).T


def _without_repeated_text(text: TokenWindows, train: Rows, remove: bool) -> tuple[Rows, list[str]]:
    """The training windows to keep, and what to warn of."""
    trained, held_out = text.split_tokens(len(train))
    if not repeated_text.is_repeated(trained, held_out):
        return train, []
    if remove and sum(map(len, held_out)) <= repeated_text.MAX_HELD_OUT_TOKENS:
        kept = train[~repeated_text.copied_windows(trained, held_out, text.width)]
        if len(kept) >= len(train) / 10:
            lost = f"{len(train) - len(kept):,} of {len(train):,} training windows"
            return kept, [f"Left out {lost}, which are copies of the text's held-out end."]
    return train, [
        "The held-out end of the text repeats its training part, so val/ and test/ flatter a "
        "model that memorises.\nGive a folder with train.txt and a val.txt of other text."
    ]


def _overlap_warning(name: str, held_out: Hashes, train: Hashes) -> Iterator[str]:
    copies = is_among(np.sort(held_out), np.sort(train)).sum()
    # Real data has a few.
    if copies > len(held_out) // 100:
        yield (
            f"{copies:,} of {len(held_out):,} {name} examples are repeats of training examples, so "
            f"{name}/ flatters a model that memorises.\nIf they were repeated on purpose, "
            f"return a '{name}' that was split off before that."
        )
