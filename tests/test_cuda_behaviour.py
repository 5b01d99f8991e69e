"""What CUDA does and a CPU does not, as far as a CPU can be made to show it."""

import json
import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from runner.config.sections import TrainerKeys
from runner.optim import muon
from runner.training import devices
from runner.training.devices import Placement, map_tensors

from support import largest_gap


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    packed = pack_sequence([torch.ones(1, 2), torch.ones(3, 2)], enforce_sorted=False)
    (moved,) = map_tensors(lambda tensor: tensor.to("meta"), [packed])
    assert [part.is_meta for part in moved] == [True, False, True, True]


def test_muon_updates_weights_whose_memory_has_moved():
    """As cuDNN moves an RNN's."""

    def trained(move):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Linear(3, 3), nn.Linear(3, 2))
        optimizer = muon(list(model.parameters()), model, lr=0.1)
        for parameter in model.parameters() if move else ():
            parameter.data = parameter.data.clone()
        model(torch.ones(1, 2, 4)).square().sum().backward()
        optimizer.step()
        return model.state_dict()

    assert largest_gap(trained(move=True), trained(move=False)) == 0


def test_fused_sgd_outlives_a_first_update_that_overflows(train, monkeypatch):
    words = ("data._target_=parts.large_blobs", "trainer.precision=fp16", "trainer.batch_size=1")
    words += ("optimizer._target_=torch.optim.SGD", "optimizer.lr=1e-5", "optimizer.momentum=0.9")
    plain = train(*words)
    monkeypatch.setattr(Placement, "is_async", True)
    # With this, memory that was never set holds NaN.
    fused = train(*words, "optimizer.fused=true", "trainer.deterministic=true")
    assert fused.column("train/skipped")[0] == 1
    assert largest_gap(fused.weights, plain.weights) < 1e-6


@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_batch_that_is_zero_over_zero_spoils_nothing(train, monkeypatch, accumulation):
    words = (
        "data._target_=parts.tokens",
        "data.size=30",
        "model._target_=distributed_parts.Awkward",
    )
    words += (
        "task._target_=distributed_parts.by_parts",
        "trainer.precision=fp64",
        "trainer.batch_size=1",
    )
    words += (f"trainer.gradient_accumulation_steps={accumulation}",)
    plain = train(*words)
    assert (None in plain.column("train/cur_loss")) == (accumulation == 1)
    monkeypatch.setattr(Placement, "is_async", True)
    assert train(*words).rows == [approx(row, abs=1e-10) for row in plain.rows]


def test_one_gpu_for_all_of_a_machines_ranks_is_refused(monkeypatch):
    place = {"RANK": "1", "MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    for name, value in place.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=r"cuda:1 would put every process on one GPU"):
        devices.place(TrainerKeys(device="cuda:1"))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_the_run_after_a_device_side_assert_gets_a_new_process(sweep, monkeypatch, workers):
    # The callback replaces it. This puts it back.
    monkeypatch.setattr(devices, "cuda_is_broken", devices.cuda_is_broken)
    words = ("callbacks.a._target_=parts.Asserts", "callbacks.a.seed=${seed}", "seed=0,1,2,3,4")
    result = sweep(*words, f"sweep.workers={workers}", status=1)
    statuses = [run.summary["status"] for run in result.runs]
    assert statuses == ["failed", "completed", "failed", "completed", "completed"]


@pytest.mark.slow
def test_with_several_gpus_the_parent_tries_no_model(sweep, monkeypatch):
    monkeypatch.setattr("runner.sweep.driver.gpu_workers", lambda job: 2)
    result = sweep(
        "model._target_=parts.notes_its_maker",
        "seed=0,1,2,3",
        "sweep.stack=true",
        "sweep.workers=2",
    )
    assert all(run.summary["stack"] for run in result.runs)
    assert str(os.getpid()) not in Path("makers").read_text().split()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize("data", ["data._target_=parts.noisy", "data=mnist1d", "data=text"])
def test_loader_workers_need_not_be_forked(train, method, data):
    Path("a.txt").write_text(json.dumps(list(range(3000))))
    more = ("data.path=a.txt", "model=gpt", "model.width=8") if data == "data=text" else ()
    words = (data, *more, "trainer.max_steps=4", "trainer.eval_every=4")
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method(method, force=True)
    try:
        assert train(*words, "trainer.num_workers=1").record == train(*words).record
    finally:
        multiprocessing.set_start_method(before, force=True)
