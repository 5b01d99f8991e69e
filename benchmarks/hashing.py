"""The CPU time that hashing 500 MB of data and drawing its val split add to a run."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import table


class _ItemByItem:
    def __init__(self, x: Any, y: Any) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, row: int) -> tuple[Any, Any]:
        return self.x[row], self.y[row]


def compare(size: int = 500_000_000) -> None:
    import datasets
    import pyarrow as pa
    import torch
    from torch.utils.data import TensorDataset, random_split

    from runner import data
    from runner.data.fingerprint import fingerprint
    from runner.data.splits import make_splits

    random = np.random.default_rng(0)

    def examples(kind: Any, row_bytes: int, copies: int = 0) -> dict[str, Any]:
        rows = size // row_bytes
        x, y = random.random((rows, row_bytes // 4 - 2), "f4"), random.integers(10, size=rows)
        x[:copies], y[:copies] = x[rows - copies :], y[rows - copies :]
        return {"train": kind(torch.from_numpy(x), torch.from_numpy(y))}

    def text() -> dict[str, Any]:
        random.integers(97, 123, size, np.uint8).tofile(path := Path(folder, "a.txt"))
        return data.text(str(path))

    def in_a_list(x: Any, y: Any) -> list[Any]:
        return list(zip(x, y.tolist(), strict=True))

    def split_at_random(x: Any, y: Any) -> Any:
        return random_split(TensorDataset(x, y), [0.9, 0.1])[0]

    def arrow(kind: Any, cell_bytes: int = 500) -> dict[str, Any]:
        values = random.integers(97, 123, size // np.dtype(kind).itemsize, kind)
        starts = np.arange(0, len(values) + 1, cell_bytes // values.itemsize, dtype=np.int32)
        if kind is np.uint8:
            cells = pa.StringArray.from_buffers(
                len(starts) - 1, *map(pa.py_buffer, (starts, values))
            )
        else:
            cells = pa.ListArray.from_arrays(starts, values)
        return {"train": datasets.Dataset(pa.table({"x": cells}), fingerprint="benchmark")}

    def token_lists() -> dict[str, Any]:
        ids = random.integers(256, size=(size // 4096, 512), dtype=np.uint8).tolist()
        return {"train": _ItemByItem(ids, [0] * len(ids))}

    forms: dict[str, Callable[[], Any]] = {
        "tensors, rows of 4 kB": lambda: examples(TensorDataset, 4000),
        "tensors, rows of 400 bytes": lambda: examples(TensorDataset, 400),
        "tensors, rows of 40 bytes": lambda: examples(TensorDataset, 40),
        "rows of 40 bytes, 1,000 of them twice": lambda: examples(TensorDataset, 40, 1000),
        "rows of 40 bytes, from `random_split`": lambda: examples(split_at_random, 40),
        "text": text,
        "a Hugging Face dataset, texts of 500 bytes": lambda: arrow(np.uint8),
        "a Hugging Face dataset, rows of 125 token ids": lambda: arrow(np.int32),
        "your own dataset, items of 12.5 kB": lambda: examples(_ItemByItem, 12_500),
        "your own dataset, items of 2.5 kB": lambda: examples(_ItemByItem, 2500),
        "your own dataset, Python lists of 512 token ids": token_lists,
        "a list of items of 1 kB": lambda: examples(in_a_list, 1000),
    }
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for name, make in forms.items():
            returned, start = make(), time.process_time()
            fingerprint(make_splits(returned, "", 0.1, 0))
            found.append([name, f"{time.process_time() - start:.1f}"])
            del returned
    table([f"{size / 1e6:g} MB as", "CPU seconds"], found)
