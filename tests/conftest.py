import os

# Before torch and wandb are imported.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import gc
import signal
from itertools import count

import pytest
from hypothesis import settings

from runner.base import secrets
from runner.cli import main
from runner.store.history import History
from runner.tracking.wandb_logger import connection

from support import Result, toy

# With torch and transformers loaded, collecting as often as Python does takes much of the time.
gc.set_threshold(100_000)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# Under nohup, or in the background, the commands that tests start would ignore these too.
# A handler that does nothing is not inherited.
for _number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(_number) == signal.SIG_IGN:
        signal.signal(_number, lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def wandb_home(tmp_path_factory):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp("wandb"))


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Only a power cut could tell the difference."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    connection.cache_clear()
    secrets.known.clear()


@pytest.fixture
def cli(capfd, monkeypatch, request):
    """Call the command in this process. Figures take most of a small run's time, so they are
    drawn only for tests marked `figures`."""
    # In this process, where a test can watch them.
    monkeypatch.setattr("runner.report.page.in_parallel", lambda all: [each() for each in all])
    if not request.node.get_closest_marker("figures"):
        monkeypatch.setattr("runner.report.training_curves.draw_run", lambda *_: None)
        monkeypatch.setattr("runner.report.style.png", lambda *_, **__: b"")
        monkeypatch.setattr("runner.report.style.for_a_paper", lambda *_: {"png": b""})
        for name in ("of_ranking", "budgets", "paper"):
            monkeypatch.setattr(f"runner.report.figures.Figures.{name}", lambda *_: {})

    def call(*words, folder=None):
        capfd.readouterr()
        status = main([str(word) for word in words])
        return Result(status, *capfd.readouterr(), folder)

    return call


@pytest.fixture
def interrupt(monkeypatch):
    """Have this process sent a signal, once, as it logs a step."""
    pending, append = {}, History.append

    def spy(self, row):
        append(self, row)
        if row["step"] in pending:
            os.kill(os.getpid(), pending.pop(row["step"]))

    monkeypatch.setattr(History, "append", spy)
    # So that a stack logs each step before it makes the next.
    monkeypatch.setattr("runner.stacking.engine._MAX_BLOCK_SIZE", 1)
    return lambda step, number=signal.SIGINT: pending.update({step: number})


def _toy_command(cli, tmp_path, name, flags, key):
    numbers = count()

    def call(*overrides, folder=None, status=0):
        folder = tmp_path / (folder or f"{name}{next(numbers)}")
        result = cli(*flags, *toy(*overrides), f"{key}='{folder}'", folder=folder)
        assert result.status == status, result.err[-1500:]
        return result

    return call


@pytest.fixture
def train(cli, tmp_path):
    return _toy_command(cli, tmp_path, "run", [], "hydra.run.dir")


@pytest.fixture
def sweep(cli, tmp_path):
    return _toy_command(cli, tmp_path, "sweep", ["-m"], "hydra.sweep.dir")
