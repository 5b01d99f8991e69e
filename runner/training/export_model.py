"""What a finished run leaves for use elsewhere: its weights, and what they need to be loaded."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import nn

from runner.base import console
from runner.base.errors import first_line
from runner.base.files import writing_to
from runner.data.splits import Data
from runner.store import run_folder
from runner.training.checkpoint.files import write_tensors


def export_model(folder: Path, model: nn.Module, weights: dict[str, Any], data: Data) -> None:
    """`weights` are those that were evaluated, which the model may no longer hold."""
    write_tensors(folder / run_folder.MODEL, weights)
    if data.table_encoding:
        data.table_encoding.save(folder)
    found = [(name, m) for name, m in model.named_modules() if hasattr(m, "save_pretrained")]
    if not found:
        return
    name, outermost = found[0]
    prefix = f"{name}." if name else ""
    own = {key.removeprefix(prefix): w for key, w in weights.items() if key.startswith(prefix)}
    # Not so under trainer.save=trainable, which asks for small files.
    if own.keys() >= outermost.state_dict().keys():
        try:
            with writing_to(folder):
                _save_pretrained(folder / run_folder.PRETRAINED, outermost, own, data)
        except (TypeError, ValueError, RuntimeError) as error:
            console.warn(f"save_pretrained failed, so only model.pt is saved: {first_line(error)}")


def _save_pretrained(folder: Path, model: Any, weights: Mapping[str, Any], data: Data) -> None:
    model.save_pretrained(folder, state_dict=weights)
    classes = getattr(data.train.dataset, "classes", None)
    if classes and len(classes) == getattr(getattr(model, "config", None), "num_labels", None):
        config = deepcopy(model.config)
        config.id2label = dict(enumerate(map(str, classes)))
        config.label2id = {label: number for number, label in config.id2label.items()}
        config.save_pretrained(folder)
    tokenizer = getattr(data.train.collate, "tokenizer", None)
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(folder)  # type: ignore[union-attr]
