"""Draws docs/images/schedules.png."""

from pathlib import Path
from typing import Any

from runner.report import style
from runner.schedules import build

STEPS = 1000
KEYS: dict[str, dict[str, Any]] = {
    "constant": {},
    "constant_with_warmup": {},
    "linear": {},
    "cosine": {},
    "cosine_with_restarts": {"cycles": 3},
    "polynomial": {},
    "exponential": {},
    "inverse_sqrt": {},
    "wsd": {},
    "multistep": {},
    "one_cycle": {},
    "plateau": {"factor": 0.5},
    "piecewise": {"spec": "1:200, 0.3:700, 0.1"},
    "sequence": {
        "phases": [
            {"name": "cosine", "length": "60%"},
            {"name": "linear", "peak": "30%", "warmup": 0},
        ]
    },
    "torch": {"name": "CyclicLR", "args": {"base_lr": 0.1, "step_size_up": 125}},
}
NOTES = {"plateau": ", as the loss stalls", "torch": ", CyclicLR"}


def rates(name: str) -> list[float]:
    import torch

    from runner.optim import Scheduler

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler = Scheduler(optimizer, build(name, total_steps=STEPS, **KEYS[name]))
    found = []
    for step in range(1, STEPS + 1):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step(1 / min(step, 250) if step % 25 == 0 else None)
    return found


with style.drawing():
    figure = style.new_figure(11, 5)
    grid = figure.subplots(3, 5, sharex=True, sharey=True)
    for axes, name in zip(grid.flat, KEYS, strict=True):
        axes.plot(rates(name), color=style.COLOURS[0])
        axes.set_title(name + NOTES.get(name, ""), fontsize=9)
    figure.supxlabel("step", fontsize=10)
    figure.supylabel("rate / peak", fontsize=10)
    Path(__file__).with_name("images").joinpath("schedules.png").write_bytes(
        style.png(figure, small=True)
    )
