"""What each process holds of a model of 100M parameters, under each `trainer.parallel`."""

import atexit
import json
import os
import resource
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.measure import measure, table

_WORK = "data=text data.path=text.txt data.context=16 model=gpt model.width=1024 model.layers=8"
_WORK += " trainer.max_steps=4 trainer.eval_every=4 trainer.max_eval_batches=1 logger=none"
_WORK += " trainer.val_fraction=0.01 trainer.test_fraction=0 trainer.keep_checkpoints=[2]"
_WORK += " callbacks.memory._target_=benchmarks.fsdp_memory.RecordMemory"


class RecordMemory:
    """Writes down the bytes of the weights, gradients and optimizer state that are here, and at
    exit the process's peak."""

    def __init__(self) -> None:
        self._found: dict[str, int] = {}
        register_optimizer_step_post_hook(self._stepped)
        atexit.register(self._write)

    def _stepped(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._optimizer = optimizer

    def on_after_optimize(self, ctx: Any, _: None) -> None:
        weights = list(ctx.model.parameters())
        state = [tensor for own in self._optimizer.state.values() for tensor in own.values()]
        tensors = [*weights, *(weight.grad for weight in weights), *state]
        here = [t.to_local() if hasattr(t, "to_local") else t for t in tensors]
        # Whole allocations, so that a slice of a larger one does not pass for small.
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in here}
        self._found = {"held": sum(storages.values()), "size": sum(map(torch.numel, weights))}

    def _write(self) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        path = Path(f"rank_{os.environ.get('RANK', 0)}.json")
        path.write_text(json.dumps({**self._found, "peak": peak}))


def compare(folder: Path) -> None:
    np.random.default_rng(0).integers(97, 123, 20_000, np.uint8).tofile(folder / "text.txt")
    rows, whole = [], 0
    for name, processes in (("one process", 1), ("ddp", 2), ("fsdp", 2)):
        words = [*_WORK.split(), f"trainer.batch_size={4 // processes}"]
        if processes > 1:
            words.append(f"trainer.parallel={name}")
        found = []
        for more in (
            ["hydra.run.dir=a"],
            ["hydra.run.dir=b", "branch_from=a/checkpoints/step_2.pt"],
        ):
            (home := folder / name).mkdir(exist_ok=True)
            given = [word.replace("text.txt", "../text.txt") for word in (*words, *more)]
            measure("runner", given, home, processes=processes)
            found.append([json.loads(path.read_text()) for path in sorted(home.glob("rank_*"))])
        whole = whole or found[0][0]["held"]
        for rank, (fresh, resumed) in enumerate(zip(*found, strict=True)):
            held = max(fresh["held"], resumed["held"])
            peaks = [f"{each['peak'] / 1e6:,.0f}" for each in (fresh, resumed)]
            rows.append([name, str(rank), f"{held / 1e6:,.0f} ({held / whole:.2f}×)", *peaks])
    title = f"{found[0][0]['size'] / 1e6:.0f}M parameters"
    table([title, "rank", "state, MB", "peak, with saving", "peak, with resuming"], rows)
