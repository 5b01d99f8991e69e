"""Reading what a command left, and launching the real one."""

import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent
PROJECT = TESTS.parent

# Twelve examples and a linear model, with nothing held out: three updates an epoch.
TOY = (
    "data._target_=parts.blobs",
    "model=linear",
    "logger=none",
    "trainer.batch_size=4",
    "trainer.max_epochs=2",
    "trainer.val_fraction=0",
    "trainer.device=cpu",
)


def inherited_environment(changes):
    """For a command. It must not share the wandb service that an earlier test started here.

    A change to None removes its variable.
    """
    paths = os.pathsep.join(map(str, (TESTS, PROJECT)))
    wanted = {**os.environ, "PYTHONPATH": paths, "WANDB_SERVICE": None, **dict(changes)}
    return {name: value for name, value in wanted.items() if value is not None}


def toy(*overrides):
    """TOY, with later overrides replacing earlier ones of the same key."""
    words = {word.partition("=")[0].lstrip("+"): word for word in (*TOY, *overrides)}
    if "model._target_" in words and words["model"] == "model=linear":
        del words["model"]
    if "trainer.max_steps" in words and words["trainer.max_epochs"] in TOY:
        del words["trainer.max_epochs"]
    if "data" in words and words["data._target_"] in TOY:
        del words["data._target_"]
    # Named, since Hydra otherwise composes once more to find out that a part is the user's own.
    custom = [
        f"{group}=custom"
        for group in ("data", "model")
        if f"{group}._target_" in words and group not in words
    ]
    return [*custom, *words.values()]


def slow(*cases):
    """Cases of a parametrized test that only the slow suite runs."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow)
        for case in cases
    ]


def strict_json(text):
    def refuse(name):
        raise AssertionError(f"{name} is not JSON")

    return json.loads(text, parse_constant=refuse)


@dataclass
class Result:
    status: int
    out: str
    err: str
    folder: Path | None = None

    @property
    def imported(self):
        """The packages, under `python -X importtime`."""
        return {line.rpartition("|")[2].strip().split(".")[0] for line in self.err.splitlines()}

    @property
    def rows(self):
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        return [strict_json(line) for line in lines]

    def column(self, name):
        return [row[name] for row in self.rows if name in row]

    @property
    def summary(self):
        return strict_json((self.folder / "summary.json").read_text())

    @property
    def weights(self):
        return torch.load(self.folder / "model.pt", weights_only=True)

    @property
    def record(self):
        """The files that an exact resume must reproduce."""
        return [(self.folder / name).read_bytes() for name in ("metrics.jsonl", "model.pt")]

    @property
    def checkpoints(self):
        return sorted(int(path.stem[5:]) for path in (self.folder / "checkpoints").glob("*.pt"))

    @property
    def comparison(self):
        return strict_json((self.folder / "comparison.json").read_text())

    @property
    def entries(self):
        (ranking,) = self.comparison["rankings"]
        return {entry["label"]: entry for entry in ranking["entries"]}

    def run(self, number):
        return Result(self.status, self.out, self.err, self.folder / str(number))

    @property
    def runs(self):
        return [self.run(n) for n in range(len(list(self.folder.glob("[0-9]*"))))]


def at(folder):
    return Result(0, "", "", Path(folder))


def largest_gap(ours, theirs):
    assert ours.keys() == theirs.keys()
    return max((ours[name].double() - theirs[name].double()).abs().max().item() for name in ours)


def start(*words, env=(), python=(), module="runner", **options):
    environment = inherited_environment(env)
    defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, *python, "-m", module, *map(str, words)]
    return subprocess.Popen(command, env=environment, text=True, **{**defaults, **options})


def finish(process, folder=None, timeout=300):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return Result(process.returncode, out, err, folder and Path(folder))


def launch(*words, folder=None, **options):
    return finish(start(*words, **options), folder)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(*words, processes=2, nodes=1, env=(), module="runner"):
    """Returns the result of the node that has rank 0, with those of all its `nodes`."""
    options = ["-m", "torch.distributed.run", f"--nnodes={nodes}"]
    options += [f"--nproc-per-node={processes // nodes}", "--local-addr=127.0.0.1"]
    options += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    keys = {"env": {"GLOO_SOCKET_IFNAME": "lo", **dict(env)}, "module": module}
    started = [start(*words, python=[*options, f"--node-rank={n}"], **keys) for n in range(nodes)]
    results = [finish(process) for process in started]
    results[0].nodes = results
    return results[0]
