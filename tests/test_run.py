"""A run as a user sees it: the real data, the terminal and the folder."""

import fcntl
import os
import pty
import struct
import termios
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from PIL import Image

from runner import models
from runner.data.builtin import mnist1d
from runner.tracking.recorder import Recorder

from support import at, launch, start, toy


@pytest.mark.slow
def test_the_default_run_reaches_92_percent():
    result = launch("scheduler=one_cycle")
    (folder,) = Path("outputs").iterdir()
    summary = at(folder).summary
    assert (result.status, result.err) == (0, "")
    assert summary["metrics"]["test/acc"] >= 0.92
    assert (summary["format"], summary["status"], summary["steps"]) == (2, "completed", 1440)
    assert not set("=,") & set(folder.name)
    for text in ("3,600 train, 400 val, 1,000 test", "warmup 30% = 432", "test/acc", str(folder)):
        assert text in result.out
    assert "\r" not in result.out
    assert len(result.out.splitlines()) < 30
    assert yaml.safe_load((folder / "config.yaml").read_text())["optimizer"]["lr"] == 0.03
    assert Image.open(folder / "curves.png").width > 1000
    models.cnn((40,), 10).load_state_dict(at(folder).weights)


@pytest.mark.parametrize(
    ("name", "size"), [("linear", 410), ("mlp", 15_210), ("cnn", 5_210), ("gru", 5_134)]
)
def test_the_models_have_their_published_sizes(name, size):
    assert sum(p.numel() for p in getattr(models, name)((40,), 10).parameters()) == size


@pytest.mark.slow
def test_the_paper_preset_follows_the_published_recipe(cli):
    words = ("+experiment=mnist1d_paper", "model=linear", "logger=none", "hydra.run.dir=run")
    run = cli(*words, folder=Path("run"))
    assert set(run.column("lr")) == {0.01}
    assert [run.summary[k] for k in ("steps", "examples_per_update", "train_examples")] == [
        *(6000, 100, 4000)
    ]
    assert run.summary["metrics"]["test/acc"] == pytest.approx(0.32, abs=0.025)


@pytest.mark.slow
def test_mnist1d_is_generated_once_and_again_if_its_cache_is_damaged(monkeypatch, tmp_path):
    arrays, calls = mnist1d.mnist1d_arrays(), []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(mnist1d, "_generate", lambda: calls.append(1) or arrays)
    mnist1d.mnist1d_arrays()
    assert np.array_equal(mnist1d.mnist1d_arrays()["x"], arrays["x"])
    assert len(calls) == 1
    (cached,) = (tmp_path / "runner").iterdir()
    cached.write_bytes(cached.read_bytes()[:1000])
    assert mnist1d.mnist1d_arrays()["x"].shape == (4000, 40)
    assert len(calls) == 2


@pytest.mark.slow
def test_a_terminal_gets_a_bar_for_the_run_and_one_for_the_epoch():
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    words = toy("data.val=3", "callbacks.slow._target_=parts.Slow")
    process = start(*words, stdout=theirs, stderr=theirs, env={"PAUSE": "0.15"})
    os.close(theirs)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            screen += chunk
    os.close(ours)
    assert process.wait() == 0
    lines = screen.decode().split("\r")
    assert any(line.startswith("run ") and "5/6" in line and "val/acc" in line for line in lines)
    assert any("epoch 2" in x and "lr " in x and "loss " in x and "acc " in x for x in lines)


def test_rows_reach_the_file_each_quarter_second_and_at_the_end(train, monkeypatch):
    written, append = [], Recorder.append

    def spy(self, row):
        append(self, row)
        written.append(len(at("run").rows))

    # Each update takes a tenth of a second.
    clock = SimpleNamespace(monotonic=lambda: len(written) / 10)
    monkeypatch.setattr("runner.tracking.recorder.time", clock)
    monkeypatch.setattr(Recorder, "append", spy)
    run = train("trainer.max_steps=8", folder="run")
    assert written == [1, 1, 1, 4, 4, 4, 7, 7]
    assert len(run.rows) == 8


def test_a_finished_run_is_left_alone(train):
    first = train(folder="run")
    before = {path: path.stat().st_mtime_ns for path in first.folder.rglob("*")}
    assert "nothing to train" in train(folder="run").out
    assert {path: path.stat().st_mtime_ns for path in first.folder.rglob("*")} == before


def test_someone_elses_files_are_not_overwritten(train):
    Path("run").mkdir()
    Path("run/model.pt").write_text("precious")
    assert "model.pt" in train(folder="run", status=2).err
    assert [path.read_text() for path in Path("run").iterdir()] == ["precious"]


def test_a_run_that_failed_to_start_may_be_corrected_in_place(train):
    train("model._target_=parts.net", "model.fail=true", folder="run", status=1)
    assert train("model._target_=parts.net", folder="run").summary["status"] == "completed"


def test_hydras_job_settings_apply(train):
    keys = ("hydra.job.chdir=true", "hydra.output_subdir=.hydra", "+hydra.job.env_set.TRIP=raise@2")
    run = train(*keys, "callbacks.trip._target_=parts.Trip", status=1)
    assert (run.folder / ".hydra/overrides.yaml").exists()
    assert (run.summary["status"], run.summary["steps"]) == ("failed", 1)
