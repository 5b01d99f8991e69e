"""`data=text_stream`: text files read front to back, a block at a time, as windows of bytes."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from runner.base.errors import ConfigError
from runner.base.seeding import permutation
from runner.data.builtin.text import files_by_split, no_text_fix, open_text, text_files

# In characters. Windows are shuffled within a block.
_BLOCK = 2**20
# With no files for them, val and test each get this share of the first block, up to a limit.
_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.05, 500


class TextStream(IterableDataset[Any]):
    classes = range(256)

    def __init__(self, files: Sequence[Path], context: int, held_out: int = 0) -> None:
        self._files, self._width, self._held_out = files, context + 1, held_out
        # The file, where in it the block begins, the block's order, and its windows given so far.
        self._at: dict[str, Any] = {"file": 0, "offset": 0, "order": None, "given": 0}

    def state_dict(self) -> dict[str, Any]:
        return self._at

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._at = state

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        at = self._at
        while at["file"] < len(self._files):
            windows, end = self.block(at["file"], int(at["offset"]))
            windows = windows[0 if at["file"] or at["offset"] else self._held_out :]
            if at["order"] is None:
                at["order"] = int(torch.randint(2**62, ()))
            for row in permutation(len(windows), at["order"])[at["given"] :].tolist():
                at["given"] += 1
                yield _pair(windows[row])
            # As text: an offset that holds a decoder's state is too large for a checkpoint.
            at.update(file=at["file"] + (not end), offset=end and str(end), order=None, given=0)

    def block(self, file: int, offset: int) -> tuple[torch.Tensor, int]:
        """Its whole windows, in a fixed random order, and where the next begins, or 0."""
        with open_text(self._files[file]) as text:
            text.seek(offset)
            read = text.read(_BLOCK)
            end = text.tell() if len(read) == _BLOCK else 0
        raw = read.encode("utf-8", "surrogateescape")
        whole = np.frombuffer(raw, np.uint8, len(raw) // self._width * self._width)
        windows = torch.from_numpy(whole.reshape(-1, self._width).copy())
        return windows[permutation(len(windows), "held out")], end


def _pair(window: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return window[:-1].long(), window[1:].long()


def load(given: str, context: int, skip_copies: bool) -> dict[str, Any]:
    sources = files_by_split(given, skip_copies)
    files = {split: text_files(found) for split, found in sources.items()}
    parts: dict[str, Any] = {split: TextStream(own, context) for split, own in files.items()}
    first = parts["train"].block(0, 0)[0] if files["train"] else []
    if len(first) < 3:
        raise ConfigError(
            f"data.path={given} does not begin with three windows of {context + 1} bytes.",
            no_text_fix(sources["train"], "Give longer text files, or lower data.context."),
        )
    each = max(1, min(_MAX_HELD_OUT, int(_HELD_OUT_SHARE * len(first))))
    windows, missing = map(_pair, first), [name for name in ("val", "test") if name not in parts]
    parts |= {name: list(islice(windows, each)) for name in missing}
    return parts | {"train": TextStream(files["train"], context, each * len(missing))}
