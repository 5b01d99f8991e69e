"""Every way of being stopped saves the work and leaves no process."""

import multiprocessing
import os
import pty
import signal
import time
from pathlib import Path

import pytest

import runner

from forked_command import Forked
from support import at, finish, start, toy

TRIP = "callbacks.trip._target_=parts.Trip"


def wait_for(name, process):
    while not Path(name).exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


@pytest.mark.slow
@pytest.mark.parametrize("nohup", [False, True])
def test_a_terminal_that_closes_saves_the_run(nohup):
    ours, theirs = pty.openpty()
    streams = {"stdout": theirs, "stderr": theirs}
    ignore = (lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)) if nohup else None
    process = start(
        *toy(TRIP), "hydra.run.dir=run", env={"TRIP": "wait@3"}, preexec_fn=ignore, **streams
    )
    wait_for("waiting", process)
    os.close(ours), os.close(theirs)
    process.send_signal(signal.SIGHUP)
    time.sleep(0.1)
    Path("waiting").unlink()
    result = finish(process, "run")
    expected = (0, "completed", [6]) if nohup else (129, "interrupted", [3])
    assert (result.status, result.summary["status"], result.checkpoints) == expected


@pytest.mark.slow
def test_a_run_goes_on_when_nobody_reads_its_output():
    Path("hold").touch()
    process = Forked(*toy("callbacks.c._target_=awkward.Prints"), "hydra.run.dir=run")
    process.stdout.readline()
    process.stdout.close()
    Path("hold").unlink()
    assert (process.wait(120), at("run").summary["status"]) == (0, "completed")


def is_alive(number):
    try:
        return Path(f"/proc/{number}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@pytest.mark.slow
@pytest.mark.parametrize("sweep", [[], ["-m", "seed=0,1", "sweep.workers=2"]], ids=["run", "sweep"])
def test_a_second_sigterm_quits_though_a_loader_hangs(sweep):
    words = toy("data._target_=awkward.hangs", "trainer.num_workers=1")
    process = Forked(*sweep, *words)
    try:
        wait_for("hung", process)
        time.sleep(1)
        for _ in range(2):
            assert process.poll() is None
            process.terminate()
            time.sleep(0.5)
        # Its output stays open while any of its processes lives.
        assert finish(process, timeout=20).status == 143
        assert not is_alive(Path("hung").read_text())
    finally:
        if is_alive(Path("hung").read_text()):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "data._target_=awkward.corrupt",
        "model._target_=awkward.FailsInALaterEvaluation data.val=12",
        "model._target_=awkward.FailsInALaterEvaluation data.test=12",
    ],
)
def test_a_run_that_fails_with_loader_workers_exits(words):
    process = start(*toy(*words.split(), "trainer.num_workers=1", "hydra.run.dir=run"))
    assert finish(process, timeout=60).status == 1
    assert at("run").summary["error"].endswith("17.png is corrupt")


@pytest.mark.slow
def test_one_stop_that_arrives_twice_still_saves():
    process = Forked(*toy(TRIP), "hydra.run.dir=run", env={"TRIP": "wait@3"})
    wait_for("waiting", process)
    process.terminate()
    while "Stopping" not in process.stderr.readline():
        assert process.poll() is None
    process.terminate()
    Path("waiting").unlink()
    assert finish(process, "run").checkpoints == [3]


def test_a_signal_between_the_starts_of_two_workers_stops_both(sweep, monkeypatch):
    begin, started = multiprocessing.process.BaseProcess.start, []

    def signal_before_the_second(process):
        if started:
            os.kill(os.getpid(), signal.SIGTERM)
        started.append(process)
        begin(process)

    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", signal_before_the_second)
    monkeypatch.setenv("PAUSE", "0.1")
    words = ("callbacks.c._target_=parts.Slow", "trainer.max_steps=100", "seed=0,1,2")
    result = sweep(*words, "sweep.workers=2", status=143)
    assert len(started) == 2
    assert not any(process.is_alive() for process in started)
    assert {run["status"] for run in result.comparison["excluded"]} <= {
        "interrupted",
        "not started",
    }
    assert len(result.comparison["excluded"]) == 3


def test_ctrl_c_in_the_library_is_a_keyboard_interrupt_after_saving(cli, interrupt):
    interrupt(3)
    with pytest.raises(KeyboardInterrupt):
        runner.run(*toy(), "hydra.run.dir=run")
    assert (at("run").summary["status"], at("run").checkpoints) == ("interrupted", [3])
