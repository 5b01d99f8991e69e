"""A sweep as a library, with no Hydra: add jobs, run them, read their results, add more."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock, Mock

import pytest

from runner.base import idle_imports
from runner.config.job import read_job
from runner.stacking.probe import Probe, probe
from runner.store.sweep_manifest import Manifest
from runner.sweep.capacity import Capacity
from runner.sweep.dispatch import Dispatcher, Overlap
from runner.sweep.driver import Sweep
from runner.sweep.job_checks import check_with_data
from runner.sweep.launch_context import LaunchContext
from runner.sweep.packing import Packer
from runner.sweep.work_item import WorkItem
from runner.training.devices import place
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


def train_round(sweep, jobs):
    numbers = sweep.add(jobs)
    left = sweep.updates_left()
    sweep.pack(spread=True)
    sweep.queue(left)
    list(sweep.train())
    return numbers


def test_a_round_reads_no_earlier_job_and_tries_no_model_again(tmp_path, monkeypatch):
    keys = {"sweep": {"stack": True}}
    with Sweep(LaunchContext(tmp_path / "sweep")) as sweep:
        train_round(sweep, [job(seed=seed, **keys) for seed in (0, 1)])
        monkeypatch.setattr("runner.sweep.prober.probe", None)
        monkeypatch.setattr("runner.store.sweep_manifest.parse_config", None)
        assert train_round(sweep, [job(seed=seed, **keys) for seed in (2, 1, 3)]) == [2, 1, 3]
    assert [run.summary["stack"]["runs"] for run in at("sweep").runs] == [2] * 4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_small_round_gives_each_worker_a_stack_of_one_that_equals_the_lone_run(tmp_path):
    trainer = {"max_steps": 20, "batch_size": 4, "device": "cpu", "precision": "fp64"}
    for name, keys in {"stacks": {"stack": True, "workers": 2}, "alone": {"stack": False}}.items():
        with Sweep(LaunchContext(tmp_path / name)) as sweep:
            for seeds in [(0, 1), (2,)]:
                train_round(sweep, [job(seed=s, sweep=keys, trainer=trainer) for s in seeds])
    for ours, theirs in zip(at("stacks").runs, at("alone").runs, strict=True):
        assert (ours.summary["stack"], theirs.summary["stack"]) == ({"runs": 1, "slot": 0}, None)
        assert ours.rows == [pytest.approx(row, abs=1e-10) for row in theirs.rows]


def test_a_study_starts_workers_for_a_first_round_that_would_not_repay_them(monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    services, trainer = Services(), {"max_steps": 90, "batch_size": 4, "device": "cpu"}
    jobs = {n: check_with_data(job(seed=n, trainer=trainer), services) for n in range(10)}
    plans = [Packer(jobs, services).plan(jobs, spread) for spread in (False, True)]
    assert [plan.workers for plan in plans] == [1, 2]


@pytest.mark.parametrize(("gpus", "cores", "started"), [(0, 4, 4), (1, 4, 4), (0, 2, 2)])
def test_a_sweep_on_a_cpu_gets_the_workers_that_its_cores_allow(monkeypatch, gpus, cores, started):
    """It was planned on four cores. A GPU that it does not use has no say."""
    monkeypatch.setattr("torch.get_num_threads", lambda: cores)
    monkeypatch.setattr("torch.cuda.is_available", lambda: gpus > 0)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr("runner.sweep.dispatch.WorkerPool", pool := MagicMock())
    dispatcher = Dispatcher(LaunchContext(Path("sweep")), Services())
    dispatcher.add([WorkItem({n: job(seed=n)}, None, None) for n in range(8)], job().sweep)
    list(dispatcher.train(Manifest(workers=4, threads=1), Overlap()))
    assert pool.call_args.args[:2] == (started, 1)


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


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_wait_for_workers_is_spent_on_imports(tmp_path, monkeypatch):
    (tmp_path / "wanted_later.py").write_text("open('imported', 'w').close()\nraise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(idle_imports, "_wanted", [])
    monkeypatch.setenv("PAUSE", "0.05")
    idle_imports.import_when_idle("wanted_later")
    keys = {"sweep": {"workers": 2}, "callbacks": {"a": {"_target_": "parts.Slow"}}}
    with Sweep(LaunchContext(tmp_path / "sweep")) as sweep:
        sweep.add([job(seed=seed, **keys) for seed in (0, 1)])
        sweep.run()
    assert Path("imported").exists()
    assert [run.summary["status"] for run in at("sweep").runs] == ["completed"] * 2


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
    capacity = Capacity(job(trainer={"device": device}), Services(), slurm, prober=None)
    assert (capacity.on_gpu, capacity.memory_per_worker) == (on_gpu, gigabytes * 2**30)
    assert capacity.placement(capacity.job).device.type == "cpu"


@pytest.mark.parametrize(
    ("megabytes", "share", "seeds", "stacked"),
    [
        # Those of resnet and gpt, and whether a stack of them was faster on an H100.
        (165, 1.0, 2, True),
        (601, 1.0, 2, False),
        (613, 0.0, 2, True),
        (47, 0.0, 1, True),
        (2019, 0.0, 1, False),
    ],
)
def test_a_study_on_a_gpu_stacks_what_gains_there(megabytes, share, seeds, stacked):
    trainer, services = {"max_steps": 200, "batch_size": 4, "device": "cuda"}, Services()
    jobs = {
        n: check_with_data(job(seed=n, trainer=trainer), services, here=False) for n in range(seeds)
    }
    prober = Mock()
    prober.probe.return_value = Probe(megabytes * 2**20, fast_layers=True, convolution_share=share)
    plan = Packer(jobs, services, slurm={"partition": "gpu"}, prober=prober).plan(jobs, spread=True)
    assert {unit.stacked for unit in plan.units} == {stacked}


def test_convolutions_of_every_kind_count_by_their_weights():
    services = Services()
    own = check_with_data(job(model={"_target_": "parts.volume_net"}), services)
    trial = probe(own, services.data(own), place(own.trainer), stack_below=2**30)
    assert trial.convolution_share == (2 + 2) / (2 + 2 + 30 + 3)


@pytest.mark.slow
def test_it_imports_neither_hydra_nor_the_compiler_and_leaves_no_thread():
    code = f"""
import sys, threading
sys.path.insert(0, {str(TESTS)!r})
from test_sweep_driver import LaunchContext, Path, Sweep, job
with Sweep(LaunchContext(Path("sweep").absolute())) as sweep:
    adamw = {{"_target_": "runner.optim.torch_adamw", "lr": 0.1}}
    sweep.add([job(optimizer=adamw)])
    sweep.run()
    sweep.add([job(seed=seed, sweep={{"stack": True}}) for seed in (1, 2)])
    sweep.run()
    loaded = {{"hydra", "omegaconf", "torch._dynamo", "sympy"}} & sys.modules.keys()
    stack = sweep.result(1).summary.stack["runs"]
    print(sweep.result(0).status, stack, sorted(loaded), threading.active_count())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.endswith("completed 2 [] 1\n"), done.stdout + done.stderr
