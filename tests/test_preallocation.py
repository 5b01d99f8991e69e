"""A recording whose results have fixed places in memory computes what its function does."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.stacking.recording import KernelRecorder
from runner.stacking.replay import Replay

# Each makes a square matrix from two: in a new place, as a view, or by writing to the first.
OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a * a.t(),
    lambda a, b: a.relu(),
    lambda a, b: (a @ b).tanh(),
    lambda a, b: a.t(),
    lambda a, b: a[1].expand(3, 3) - b,
    lambda a, b: torch.cat([a, b]).split(3)[1],
    lambda a, b: torch.cat([a, b])[2:5].sin(),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.add_(b.clone()),
    lambda a, b: a.new_empty(3, 3).copy_(b),
    lambda a, b: a.sort(0).values.masked_fill(b > 0, 1),
    lambda a, b: torch.where(a > b, a, b.sum(0)),
    lambda a, b: a.float().cos().double(),
]


def assert_replays(function, *shapes):
    """`function` takes a state, which it may write to, and inputs."""
    generator = torch.Generator().manual_seed(0)

    def draw():
        return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]

    with KernelRecorder(examples := draw()) as recorder:
        output = function(*examples)
    theirs = draw()[0]
    replay = Replay(recorder.finish([output]), [ours := theirs.clone()], compiled=False)
    updates = [draw()[1:] for _ in range(3)]
    # All updates first: a later one must not write over an earlier one's output.
    found = [replay([each.clone() for each in inputs])[0] for inputs in updates]
    expected = [function(theirs, *inputs) for inputs in updates]
    torch.testing.assert_close((found, ours), (expected, theirs))


@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), *[st.integers(1, 4)] * 2), max_size=12))
@settings(max_examples=60, deadline=None)
def test_any_mix_of_views_writes_and_new_results_replays(program):
    def function(state, x):
        values = [state, x, state + 1, x + 1]
        for operation, first, second in program:
            values.append(operation(values[-first], values[-second]))
        return values[-1] + values[-3]

    assert_replays(function, (3, 3), (3, 3))


def test_a_result_that_a_sparse_tensor_holds_is_not_written_over():
    indices = torch.tensor([[0, 2, 1], [1, 2, 0]])

    def function(state, x):
        sparse = torch.sparse_coo_tensor(indices, x[0] * 2, (3, 3), check_invariants=False)
        return (x[1] + 1) * sparse.to_dense()

    assert_replays(function, (3, 3), (3, 3))


def test_a_tensor_may_change_its_shape_in_place():
    assert_replays(lambda state, x: (y := x + 1) + y.sin().t_() * state, (3, 3), (3, 3))


@pytest.mark.parametrize("on_amd", [False, True])
def test_a_narrow_product_over_many_examples_replays(monkeypatch, on_amd):
    monkeypatch.setattr("runner.stacking.preallocation._IS_AMD", on_amd)
    assert_replays(lambda g, x: g.bmm(x.mT) + 1, (2, 3, 256), (2, 5, 256))


@pytest.mark.parametrize("most", [0, 100])
def test_results_that_get_no_place_are_allocated_in_each_update(monkeypatch, most):
    monkeypatch.setattr("runner.stacking.preallocation._MOST_BYTES", most)
    assert_replays(lambda state, x: ((x + 1) @ (state * x).t()).relu() + 1, (3, 3), (3, 3))
