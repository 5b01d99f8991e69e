"""`data=dataset_dict`: labelled texts from the datasets library, tokenized a batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from runner.base import console
from runner.base.errors import ConfigError, first_line
from runner.base.extras import optional_module, pretrained
from runner.data.array_hashing import Hashes, combine, hash_arrow_rows
from runner.data.check_datasets import is_unlabelled
from runner.data.files import split_named, unknown_column
from runner.data.labels import class_order, void_label


@dataclass
class Texts:
    rows: Any
    columns: Sequence[str]
    labels: torch.Tensor
    # None where the targets are numbers to predict.
    classes: Sequence[Any] | None

    def __len__(self) -> int:
        return len(self.labels)

    def hash_examples(self) -> Hashes:
        texts = hash_arrow_rows(self.rows.select_columns(list(dict.fromkeys(self.columns))))
        return combine(texts, self.labels.double().numpy().view("uint64"))

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.rows[index]
        return {"texts": [row[name] or "" for name in self.columns], "labels": self.labels[index]}


def load(
    given: str,
    tokenizer: str,
    columns: Sequence[str],
    target: str,
    max_length: int,
    void_is_class: bool,
) -> dict[str, Any]:
    splits = {split_named(name): rows for name, rows in _read(given).items()}
    if splits.pop(None, None):
        console.warn(f"Only the train, validation and test splits of {given} are used.")
    if "test" in splits and is_unlabelled(splits["test"], (target,)):
        del splits["test"]
    if "train" not in splits or not 0 < len(columns) < 3:
        raise ConfigError(
            f"data.path={given} needs a train split, and data.columns one text or a pair.",
            "Name a DatasetDict that has one.",
        )
    for rows in splits.values():
        for key, name in (("target", target), *(("columns", name) for name in columns)):
            if name not in rows.column_names:
                raise unknown_column(key, name, rows.column_names, given)
    values = {split: list(rows[target]) for split, rows in splits.items()}
    # Beside a class 0, -1 marks a row that has no label.
    for split, own in values.items() if 0 in values["train"] else ():
        if hidden := sum(label == -1 and isinstance(label, int) for label in own):
            console.warn(f"Left out {console.count(hidden, f'{split} row')} whose {target} is -1.")
            splits[split] = splits[split].select([n for n, label in enumerate(own) if label != -1])
            values[split] = [label for label in own if label != -1]
    if not all(isinstance(value, int | float | str) for own in values.values() for value in own):
        raise ConfigError(f"Not every row has one {target}.", "Fill it in, or remove the row.")
    regression = any(isinstance(value, float) for value in values["train"])
    classes = None if regression else class_order(values)
    if not void_is_class and (void := void_label(classes or ())) is not None:
        raise ConfigError(
            f"{target} holds {void}, far from the other labels: it may mark rows that have none.",
            "Remove those rows. If it is a class, add task.void_is_class=true.",
        )
    numbers = {value: number for number, value in enumerate(classes or ())}
    parts: dict[Any, Any] = {}
    for split, own in values.items():
        labels = torch.tensor([numbers.get(value, value) for value in own])
        parts[split] = Texts(splits[split], columns, labels, classes)
    parts["collate_fn"] = TokenizingCollator(pretrained("AutoTokenizer", tokenizer), max_length)
    return parts


def _read(given: str) -> Any:
    datasets, path = optional_module("datasets", "data=dataset_dict"), Path(given).expanduser()
    try:
        if (path / "dataset_dict.json").exists():
            return datasets.load_from_disk(str(path))
        return datasets.load_dataset(str(path) if path.exists() else given)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"data.path={given} cannot be loaded: {first_line(error)}",
            "Name a folder that save_to_disk wrote, one with train.csv and others, or a hub's set.",
        ) from None


@dataclass
class TokenizingCollator:
    tokenizer: Any
    max_length: int

    def __call__(self, items: list[dict[str, Any]]) -> dict[str, Any]:
        texts = map(list, zip(*(item["texts"] for item in items), strict=True))
        batch = self.tokenizer(
            *texts, padding=True, truncation=True, max_length=self.max_length, return_tensors="pt"
        )
        return {**batch, "labels": torch.stack([item["labels"] for item in items])}
