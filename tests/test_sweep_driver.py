"""A sweep as a library, with no Hydra: add jobs, run them, read their results, add more."""

import subprocess
import sys
from pathlib import Path

import pytest

from runner.config.job import read_job
from runner.sweep.capacity import Capacity
from runner.sweep.driver import Sweep
from runner.sweep.launch_context import LaunchContext
from runner.training.shared_services import Services

from support import TESTS, at


def job(lr=0.1, seed=0, **sections):
    config = {
        "seed": seed,
        "data": {"_target_": "parts.counted_blobs"},
        "model": {"_target_": "runner.models.linear"},
        "task": {"_target_": "runner.tasks.classification"},
        "optimizer": {"_target_": "runner.optim.sgd", "lr": lr},
        "scheduler": {"_target_": "runner.schedules.constant"},
        "trainer": {"max_epochs": 2, "batch_size": 4, "device": "cpu"},
        "logger": {"mode": "disabled"},
    }
    return read_job(config | sections)


def test_a_round_can_follow_from_the_results_of_the_last(tmp_path, train):
    with Sweep(LaunchContext(tmp_path / "sweep")) as sweep:
        assert sweep.add([job(0.001), job(0.1), job(0.001)]) == [0, 1, 0]
        sweep.run()
        best = min(map(sweep.result, (0, 1)), key=lambda result: result.value("val/loss"))
        assert sweep.add([job(best.job.lr, seed) for seed in (0, 1)]) == [1, 2]
        sweep.run()
    assert len(Path("loads.log").read_text().split()) == 1
    words = ("optimizer=sgd", "scheduler=constant", "seed=1", "data._target_=parts.counted_blobs")
    assert at("sweep").run(2).record == train(*words).record


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_stay_from_round_to_round(tmp_path):
    keys = {"sweep": {"workers": 2}, "callbacks": {"a": {"_target_": "parts.NotesItsProcess"}}}
    with Sweep(LaunchContext(tmp_path / "sweep")) as sweep:
        for seeds in [(0, 1), (2, 3), (4,)]:
            sweep.add([job(seed=seed, **keys) for seed in seeds])
            sweep.run()
    processes = [int(run.column("process")[0]) for run in at("sweep").runs]
    assert len(processes) == 5
    assert len(set(processes)) == 2
    assert not any(Path("/proc", str(process)).exists() for process in processes)


@pytest.mark.parametrize(
    ("device", "keys", "on_gpu", "gigabytes"),
    [
        ("auto", {"mem_gb": 100}, False, 32),
        ("auto", {"mem_gb": 100, "gres": "gpu:1"}, True, 4),
        ("cpu", {"gpus_per_node": 1}, False, 4),
        ("cuda", {}, True, 4),
    ],
)
def test_a_sweep_on_slurm_is_planned_for_the_node_that_it_asks_for(device, keys, on_gpu, gigabytes):
    slurm = dict.fromkeys(["gpus_per_node", "gpus_per_task", "gres", "mem_gb"]) | keys
    capacity = Capacity(job(trainer={"device": device}), Services(), slurm)
    assert (capacity.on_gpu, capacity.memory_per_worker) == (on_gpu, gigabytes * 2**30)
    assert capacity.placement(capacity.job).device.type == "cpu"


@pytest.mark.slow
def test_it_imports_no_hydra():
    code = f"""
import sys
sys.path.insert(0, {str(TESTS)!r})
from test_sweep_driver import LaunchContext, Path, Sweep, job
with Sweep(LaunchContext(Path("sweep").absolute())) as sweep:
    sweep.add([job()])
    sweep.run()
    print(sweep.result(0).status, sorted({{"hydra", "omegaconf"}} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.endswith("completed []\n"), done.stderr
