"""`python -m runner preview key=value ...`: a sweep's curves and its size. Trains nothing."""

from collections.abc import Sequence
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.types import HydraContext
from omegaconf import OmegaConf

from runner import console
from runner.cli.arguments import read_request
from runner.config.overrides import key_of, parse
from runner.files import shown
from runner.sweep.expand import expand
from runner.sweep.plan import Planned, Planner, distinct, named, overview, warn_once

_RUNS_LISTED = 40


def main(words: list[str]) -> int:
    request = read_request(words)
    if request.flags.help:
        console.say(f"{__doc__}\nIt takes the overrides that a run or a sweep does.")
        return 0
    config, loader = request.compose(), request.hydra.config_loader
    planner = Planner(HydraContext(loader, Callbacks()), config, elsewhere=True)
    overrides = [word for word in request.overrides if not parse(word).is_hydra_override()]
    params = OmegaConf.select(config, "hydra.sweeper.params") or {}
    read = planner.read(expand(params, overrides, loader))

    from runner.report.preview import Sketch, draw, in_terminal
    from runner.training.plan import Services

    planned = named(distinct(planner.check(read, Services(), strict=True)), "")
    sketches = []
    for one in _one_for_each_curve(planned):
        assert one.schedules
        schedule, name = one.schedules.main, one.job.name or ""
        if schedule.shape.left_to_optimizer:
            console.say(f"{name}: {schedule.end:,} updates")
            console.say("  This curve depends on training: Adafactor chooses each rate.\n")
            continue
        sketches.append(sketch := Sketch.of(name, schedule))
        console.say(f"{name}: {sketch.length:,} updates, peak {schedule.peak:g}\n  {one.durations}")
        if sketch.depends_on_training:
            console.say(
                "  This curve depends on training. It is drawn as if it never cut the rate."
            )
        console.say(in_terminal(sketch) + "\n")
    if len(planned) > 1:
        for number, one in enumerate(planned[:_RUNS_LISTED]):
            console.say(f"{number:>4}  {one.job.name}")
        if len(planned) > _RUNS_LISTED:
            console.say(f"      and {len(planned) - _RUNS_LISTED:,} more")
    warn_once(planned)
    console.say(f"This would take {overview(planned, len(read))}.")
    if sketches:
        path = _folder(planner.folder, request.overrides) / "preview.png"
        draw(sketches, path)
        console.say(f"Picture: {shown(path)}")
    return 0


def _one_for_each_curve(planned: Sequence[Planned]) -> list[Planned]:
    """Seeds share a curve, and rates only scale it: show the first of each."""
    first: dict[str, Planned] = {}
    for one in planned:
        shape = {key: value for key, value in one.resolved.items() if key.startswith("scheduler.")}
        first.setdefault(f"{shape} {one.updates}", one)
    return named(list(first.values()), "")


def _folder(sweep_folder: Path, overrides: Sequence[str]) -> Path:
    if "hydra.sweep.dir" in map(key_of, overrides):
        return sweep_folder
    return sweep_folder.with_name(sweep_folder.name.removesuffix("_sweep") + "_preview")
