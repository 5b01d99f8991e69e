"""An IterableDataset as training data: read in order, and resumable from a checkpoint."""

import hashlib
import warnings
from collections.abc import Callable
from copy import deepcopy
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from runner.base import console
from runner.base.errors import ConfigError
from runner.base.extras import optional_module
from runner.base.seeding import reseed
from runner.data.hashing import content_hashes

# The items that are kept in memory: of a training stream, enough to check a job; of a held-out
# one, which may be endless, those that are evaluated.
_SAMPLED, _HELD_OUT = 64, 10_000
_END = object()
_NOT_EXACT = "The stream has other examples than before, so the resumed run is not exact."


class _ItemList(list[Any]):
    """A list that can carry its stream's `classes`."""


def first_items(stream: Any, split: str) -> _ItemList:
    _loader_of(stream)
    most = _SAMPLED if split == "train" else _HELD_OUT
    reseed("beginning", split)
    items = _ItemList(map(_copied, islice(stream, most + 1)))
    if not items:
        raise ConfigError(f"The data's '{split}' is an empty stream.", "Give it examples.")
    if items[most:] and split != "train":
        console.warn(f"Only the first {most:,} examples of the '{split}' stream are used.")
    del items[most:]
    if hasattr(stream, "classes"):
        vars(items)["classes"] = stream.classes
    return items


def _copied(item: Any) -> Any:
    """A copy of its arrays, since a stream may fill one buffer again and again."""
    return tree_map_only(np.ndarray, np.copy, tree_map_only(torch.Tensor, torch.clone, item))


def _loader_of(stream: Any) -> Any:
    loaders = optional_module("torchdata.stateful_dataloader", "a stream")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'set_vital' is deprecated")
        return loaders.StatefulDataLoader(stream, batch_size=None, collate_fn=_copied)


class StreamReader:
    """Makes the stream again at its end. Each item is seeded from its pass and its position."""

    def __init__(self, make: Callable[[], Any], seed: int, per_update: int) -> None:
        self._make, self._seed, self._size = make, seed, per_update
        # The last update that it has given, and the next one's items if it has looked at them.
        self._step, self._next_items = -1, list[Any]()
        self._saved: dict[str, Any] = {"step": -1}
        self.warnings: list[str] = []

    def items(self, step: int) -> list[Any]:
        self._seek(step - 1)
        items, self._next_items, self._step = self._next_items or self._update(), [], step
        return items

    def bookmark(self, step: int) -> dict[str, Any]:
        if self._saved["step"] != step:
            self._seek(step)
            state = deepcopy(self._loader.state_dict())
            own = state["dataset_state"], state["fetcher_state"]["dataset_iter_state"]
            mark = {"step": step, "pass": self._pass, "place": self._position}
            mark["loader"] = state if own != (None, None) else None
            self._next_items = self._update()
            self._saved = mark | {"next": _digest(self._next_items)}
        return self._saved

    def go_to(self, mark: dict[str, Any]) -> None:
        self._saved, self._step = mark, -1

    def _seek(self, step: int) -> None:
        if step == self._step:
            return
        self._step, self._next_items, mark = step, [], self._saved
        if mark["step"] != step:
            self._open(0)
            for _ in range(step):
                self._update()
        # A stream's own state may lack its shuffle buffer, and then gives other items.
        elif not (mark["loader"] and self._reopen(mark, mark["loader"])):
            console.say(f"Reading the stream's first {mark['place']:,} examples again.")
            if not self._reopen(mark, None):
                self.warnings.append(_NOT_EXACT)
                console.warn(_NOT_EXACT)

    def _reopen(self, mark: dict[str, Any], state: Any) -> bool:
        """Go to a saved position. Returns whether the same items follow as did then."""
        self._open(mark["pass"], state)
        if state:
            self._position = mark["place"]
        for _ in range(mark["place"] - self._position):
            self._next()
        self._next_items = self._update()
        return bool(_digest(self._next_items) == mark["next"])

    def _open(self, number: int, state: Any = None) -> None:
        self._pass, self._position, stream = number, 0, self._make()
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(number)
        self._loader = _loader_of(stream)
        if state:
            self._loader.load_state_dict(deepcopy(state))
        reseed("stream", self._seed, number)
        self._iterator = iter(self._loader)

    def _update(self) -> list[Any]:
        return [self._next() for _ in range(self._size)]

    def _next(self) -> Any:
        reseed("stream", self._seed, self._pass, self._position)
        if (item := next(self._iterator, _END)) is not _END:
            self._position += 1
            return item
        if not self._position:
            raise ConfigError(
                "The stream gave nothing when it was made anew.",
                "Make it inside the data's target, and have it open its source in __iter__.",
            )
        self._open(self._pass + 1)
        return self._next()


def _digest(items: list[Any]) -> str:
    return hashlib.sha256(b"".join(content_hashes(items))).hexdigest()
