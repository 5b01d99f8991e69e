import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from runner.optim import ReferenceAdamW

from support import TESTS


def parameter(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("case", json.loads((TESTS / "reference/adamw.json").read_text()))
def test_it_matches_the_reference_values(case):
    theta = parameter(*case["start"])
    optimizer = ReferenceAdamW([theta], **case["args"])
    for gradient, expected in zip(case["grads"], case["params_after_each"], strict=True):
        theta.grad = torch.tensor(gradient, dtype=torch.float64)
        optimizer.step()
        assert theta.tolist() == approx(expected, rel=case["rtol"], abs=0)


@given(st.floats(1e-4, 1), st.floats(0, 0.99), st.floats(0, 0.9999), st.integers(0, 1000))
def test_it_is_torchs_adamw_without_eps_and_decay(lr, beta1, beta2, seed):
    ours, theirs = parameter(1, -2), parameter(1, -2)
    keys = {"lr": lr, "betas": (beta1, beta2), "eps": 0, "weight_decay": 0}
    optimizers = ReferenceAdamW([ours], **keys), torch.optim.AdamW([theirs], **keys)
    for gradient in torch.randn(5, 2, generator=torch.Generator().manual_seed(seed)).double():
        ours.grad, theirs.grad = gradient, gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-12)


def test_eps_enters_before_the_bias_correction():
    theta = parameter(0)
    theta.grad = torch.full_like(theta, 1e-6)
    ReferenceAdamW([theta], lr=1).step()
    assert theta.item() == approx(-0.030653, abs=1e-6)


def test_it_takes_a_closure_and_skips_parameters_without_a_gradient():
    used, unused = parameter(3), parameter(3)

    def closure():
        (loss := used.square().sum()).backward()
        return loss

    assert ReferenceAdamW([used, unused], weight_decay=0.5).step(closure).item() == 9
    assert used.item() < 3
    assert unused.item() == 3


def test_it_refuses_sparse_gradients_before_changing_anything():
    dense, sparse = parameter(1), parameter(1)
    dense.grad, sparse.grad = torch.ones_like(dense), torch.ones_like(sparse).to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        ReferenceAdamW([dense, sparse]).step()
    assert dense.item() == 1


@pytest.mark.parametrize(
    "keys",
    [{"lr": -1}, {"lr": float("nan")}, {"betas": (1, 0.9)}, {"eps": -1}, {"weight_decay": -1}],
)
def test_it_checks_its_arguments(keys):
    with pytest.raises(ValueError, match=next(iter(keys))):
        ReferenceAdamW([parameter(0)], **keys)
    with pytest.raises(ValueError, match=next(iter(keys))):
        ReferenceAdamW([{"params": [parameter(0)], **keys}])
