"""Finding the training windows of a text that are copies of its held-out end."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from runner.data.array_datasets import in_chunks
from runner.data.array_hashing import hash_rows, is_among

# So many equal tokens in a row are a copy, and no coincidence.
_SPAN = 64
# A text counts as repeated if so many of so many held-out passages occur in its training part.
_FOUND, _PASSAGES = 4, 32
# Searching takes up to 24 bytes of memory for each held-out token.
MAX_HELD_OUT_TOKENS = 2**26

Tokens = Sequence[NDArray[Any]]


def is_repeated(train: Tokens, held_out: Tokens) -> bool:
    """A quick test. A copy of `step + _SPAN` tokens holds a span that starts on a step."""
    step = max(_SPAN, sum(map(len, train)) // 2**15)
    known = _distinct_spans(train, step)
    passages = [
        part[start : start + step + _SPAN]
        for part in held_out
        for start in range(0, len(part), max(step, sum(map(len, held_out)) // _PASSAGES))
    ]
    found = sum(is_among(_distinct_spans([passage], 1), known).any() for passage in passages)
    return bool(found and found >= len(passages) * _FOUND / _PASSAGES)


def copied_windows(train: Tokens, held_out: Tokens, width: int) -> NDArray[np.bool_]:
    """For each window of the training parts, whether it overlaps a copy of held-out text."""
    known = _distinct_spans(held_out, 1)
    masks = []
    for part in train:
        # A last window of one token is not used.
        mask = np.zeros((len(part) + width - 2) // width, bool)
        step = min(width, _SPAN // 2)
        for first, hashes in _span_hashes(part, step):
            starts = step * (first + np.flatnonzero(is_among(hashes, known)))
            # The copy may reach up to a step beyond the spans that were compared.
            for offset in range(-step, _SPAN + 2 * step, step):
                mask[((starts + offset) // width).clip(0, len(mask) - 1)] = True
        masks.append(mask)
    return np.concatenate(masks)


def _distinct_spans(parts: Tokens, step: int) -> NDArray[np.uint64]:
    """Their hashes, sorted."""
    chunks = [np.unique(hashes) for part in parts for _, hashes in _span_hashes(part, step)]
    return np.unique(np.concatenate([np.empty(0, np.uint64), *chunks]))


def _span_hashes(tokens: NDArray[Any], step: int) -> Iterator[tuple[int, NDArray[np.uint64]]]:
    """A hash of the span at every `step`-th token, in chunks, each with its first span's number."""
    if len(tokens) >= _SPAN:
        for first, spans in in_chunks(sliding_window_view(tokens, _SPAN)[::step], 2**18):
            yield first, hash_rows(spans)
