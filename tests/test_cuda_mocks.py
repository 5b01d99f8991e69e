"""CUDA's start, graphs and dropout kernel, on mocks that follow torch's source."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.nn import functional

import runner
from runner.config.sections import TrainerKeys
from runner.stacking import fast_ops
from runner.stacking.cuda_graph import CudaGraph
from runner.stacking.replay import Replay
from runner.sweep.work_item import WorkItem
from runner.training.devices import Placement

from support import largest_gap, toy


def test_a_cpu_run_from_the_library_does_not_start_cuda(cli, monkeypatch):
    def start():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda.random, "_lazy_init", start)
    assert runner.run(*toy())["status"] == "completed"


def on_a_gpu_with(generator, monkeypatch):
    monkeypatch.setattr(torch.cuda, "default_generators", (None, generator))
    for name in ("set_device", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda _: None)
    return Placement(torch.device("cuda", 1), TrainerKeys()).configured()


def test_a_run_leaves_its_gpus_generator_and_autograd_as_they_were(monkeypatch):
    generator = torch.Generator().manual_seed(7)
    with on_a_gpu_with(generator, monkeypatch):
        generator.manual_seed(8)
        assert not torch.autograd.is_multithreading_enabled()
    assert generator.initial_seed() == 7
    assert torch.autograd.is_multithreading_enabled()


def test_a_generator_that_an_error_has_broken_does_not_hide_that_error(monkeypatch):
    generator = Mock(**{"set_state.side_effect": RuntimeError("device-side assert triggered")})
    with pytest.raises(RuntimeError, match="in the model"), on_a_gpu_with(generator, monkeypatch):
        raise RuntimeError("device-side assert triggered in the model")


class MockCuda:
    """A kernel that is launched during a capture is kept only if it is on the capture's stream."""

    def __init__(self):
        self.stream, self.capture, self.fails, self.misses = "main", None, False, False
        self.state, self.sync_debug_mode, self.replays = SimpleNamespace(capturing=False), 0, 0
        generator = SimpleNamespace(
            graphsafe_get_state=lambda: self.state,
            graphsafe_set_state=lambda state: setattr(self, "state", state),
            clone_state=lambda: SimpleNamespace(capturing=False),
        )
        self.functions = {
            "default_generators": {None: generator},
            "CUDAGraph": self.new_graph,
            "graph": self.capturing,
            "Stream": lambda device: f"side stream of {device}",
            "current_stream": lambda device: self.stream,
            "set_stream": lambda stream: setattr(self, "stream", stream),
            "get_sync_debug_mode": lambda: self.sync_debug_mode,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_debug_mode", mode),
        }

    def new_graph(self):
        def replay():
            self.replays += 1
            for kernel in kernels:
                kernel()

        kernels = []
        return SimpleNamespace(kernels=kernels, replay=replay)

    @contextmanager
    def capturing(self, graph, stream="side stream of another GPU", **_):
        before, self.stream, self.capture, self.state.capturing = self.stream, stream, graph, True
        yield
        self.capture = None
        if self.fails:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.stream, self.state.capturing = before, False

    def add(self, total, x):
        """A program that adds x to the total, and returns the total."""
        result = torch.zeros(())

        def kernel():
            result.copy_(total.add_(x))

        if not self.capture:
            kernel()
        elif self.stream == f"side stream of {total.device}" and not self.misses:
            self.capture.kernels.append(kernel)
        return [result]


@pytest.fixture
def cuda(monkeypatch):
    mock = MockCuda()
    for name, function in mock.functions.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr("runner.stacking.replay.bind_kernels", lambda _: mock.add)
    return mock


def running_totals(numbers):
    recording = SimpleNamespace(
        program=SimpleNamespace(code=""),
        inputs=[torch.zeros(()), torch.ones(())],
        constants=[],
        draws=[],
        devices={torch.device("cuda", 1)},
    )
    replay = Replay(recording, [torch.tensor(10.0)], compiled=False)
    return [replay([torch.tensor(number)])[0].item() for number in numbers]


def test_a_graph_is_captured_on_a_stream_of_its_own_gpu(cuda, capfd):
    assert running_totals([1.0, 2.0, 3.0]) == [11, 13, 16]
    # One is the check of the new graph.
    assert cuda.replays == 4
    assert not capfd.readouterr().err


@pytest.mark.parametrize("fault", ["fails", "misses"])
def test_a_bad_capture_is_reported_and_spoils_nothing(cuda, capfd, fault):
    setattr(cuda, fault, True)
    assert running_totals([1.0, 2.0, 3.0]) == [11, 13, 16]
    assert (cuda.stream, cuda.state.capturing, cuda.sync_debug_mode) == ("main", False, 0)
    assert "without a CUDA graph" in capfd.readouterr().err


def test_a_kernel_that_waits_for_the_host_is_never_captured(cuda):
    def waits():
        total.add_(1)
        assert not cuda.capture
        if cuda.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    total = torch.zeros(())
    with pytest.raises(RuntimeError, match="synchronizing"):
        CudaGraph(waits, [], [total])
    assert (total.item(), cuda.sync_debug_mode) == (0, 0)


@pytest.fixture
def fused_dropout(monkeypatch):
    """On CUDA, dropout calls native_dropout, whose kernel does not draw as `bernoulli_` does."""

    def kernel(x, p, train):
        kept = torch.rand_like(x) < 1 - p
        return x * kept.flip(0) / (1 - p), kept.flip(0)

    def dropout(x, p, train):
        return torch.native_dropout(x, p, train)[0] if train else x

    monkeypatch.setattr(functional._VF, "dropout", dropout, raising=False)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("native_dropout", kernel, "CPU")
        yield


DROPOUT = ("model._target_=parts.net", "model.norm=false", "trainer.precision=fp64")


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_stack_of_one_seed_draws_the_dropout_masks_of_a_lone_run(sweep, train, fused_dropout):
    words = (*DROPOUT, "task._target_=stacking_parts.Counting")
    run = sweep(*words, "lr_scale=1,2", "sweep.stack=true").run(1)
    assert run.summary["stack"]
    assert largest_gap(run.weights, train(*words, "lr_scale=2").weights) < 1e-12


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_stack_of_several_seeds_draws_the_dropout_masks_of_lone_runs(sweep, train, fused_dropout):
    run = sweep(*DROPOUT, "seed=0,1", "sweep.stack=true").run(1)
    assert run.summary["stack"]
    assert largest_gap(run.weights, train(*DROPOUT, "seed=1").weights) < 1e-12


@pytest.mark.parametrize("right", [True, False])
def test_a_stack_that_was_planned_on_a_cpu_is_checked_on_its_gpu(sweep, train, monkeypatch, right):
    on_the_cpu = WorkItem.train

    def on_a_gpu(item, services, kept):
        with monkeypatch.context() as patch:
            patch.setattr(Placement, "is_async", True)
            patch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
            if not right:
                patch.setitem(fast_ops._FAST_LAYERS, functional.linear, without_bias)
            return on_the_cpu(item, services, kept)

    def without_bias(x, weight, bias):
        return x @ weight.t() + 0 * bias

    monkeypatch.setattr(WorkItem, "train", on_a_gpu)
    result = sweep(*DROPOUT, "seed=0,1", "sweep.stack=true")
    assert "2 runs train in 1 stack" in result.out
    assert bool(result.run(1).summary["stack"]) == right
    assert ("comes out differently" in result.err) != right
    assert largest_gap(result.run(1).weights, train(*DROPOUT, "seed=1").weights) < 1e-12
