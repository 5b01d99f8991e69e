"""Calling the fused kernel directly must not change a bit of torch's AdamW."""

from copy import deepcopy

import pytest
import torch

from runner.optim import torch_adamw
from runner.optim.optimizer_group import ScheduledOptimizer
from runner.training.devices import map_tensors

SINGLE, DOUBLE = torch.float32, torch.float64


def adamw(types, **keys):
    a, b, c = (torch.linspace(-1, 1, 21, dtype=dtype).requires_grad_() for dtype in types)
    groups = [{"params": [a, b]}, {"params": [c], "weight_decay": 0.3, "eps": 1e-3}]
    return torch.optim.AdamW(groups, lr=0.1, fused=True, **keys)


def prepare(optimizer, step, missing=()):
    generator = torch.Generator().manual_seed(step)
    for group in optimizer.param_groups:
        group.update(lr=0.1 / step, betas=(0.9 - step / 100, 0.5))
        for parameter in group["params"]:
            parameter.grad = torch.randn(21, generator=generator, dtype=parameter.dtype)
    if step in missing:
        optimizer.param_groups[0]["params"][1].grad = None


def assert_same(ours, theirs):
    def everything(optimizer):
        return [group["params"] for group in optimizer.param_groups], optimizer.state_dict()[
            "state"
        ]

    torch.testing.assert_close(everything(ours), everything(theirs), rtol=0, atol=0)


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(
    ("types", "missing", "through_torch"),
    [
        ((SINGLE, SINGLE, DOUBLE), (), [1]),
        ((SINGLE, SINGLE, SINGLE), (1, 2, 6), [1, 2, 3, 6]),
        ((SINGLE, DOUBLE, SINGLE), (), list(range(1, 9))),
    ],
    ids=["plain", "a gradient is sometimes missing", "two types in a group"],
)
def test_updates_equal_torchs(amsgrad, types, missing, through_torch):
    ours, theirs = adamw(types, amsgrad=amsgrad), adamw(types, amsgrad=amsgrad)
    member, slow = ScheduledOptimizer("main", ours, 0.1, ["lr"], direct=True), []
    ours.register_step_post_hook(lambda *_: slow.append(step))
    for step in range(1, 9):
        for optimizer in (ours, theirs):
            prepare(optimizer, step, missing)
        member.step(None)
        theirs.step()
    assert_same(ours, theirs)
    assert slow == through_torch


def test_a_loaded_state_replaces_the_one_in_use():
    ours, theirs = adamw([SINGLE] * 3), adamw([SINGLE] * 3)
    member = ScheduledOptimizer("main", ours, 0.1, ["lr"], direct=True)
    for step in range(1, 9):
        if step == 3:
            saved = deepcopy(theirs.state_dict())
        if step == 6:
            member.load(deepcopy(saved))
            theirs.load_state_dict(saved)
        for optimizer in (ours, theirs):
            prepare(optimizer, step)
        member.step(None)
        theirs.step()
    assert_same(ours, theirs)


def low_rank_start():
    return torch.linalg.svd(torch.arange(48.0).sin().view(6, 8), full_matrices=False).Vh[:3]


LAYOUTS = {
    "columns": lambda: torch.arange(48.0).sin().view(6, 8)[:, :4],
    "every other": lambda: torch.arange(48.0).sin()[::2],
    "svd": low_rank_start,
    "transposed": lambda: torch.arange(48.0).sin().view(6, 8).t(),
}


def fit(weight, step, between=lambda: None):
    goal = torch.arange(float(weight.numel())).view(weight.shape).cos()
    for _ in range(6):
        weight.grad = None
        (weight - goal).square().sum().backward()
        between()
        step()
    return weight.detach()


def by_torchs_default(make, kind=torch.optim.AdamW, **keys):
    weight = torch.nn.Parameter(make())
    return fit(weight, kind([weight], lr=0.1, **keys).step)


@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
def test_the_default_optimizer_trains_a_parameter_of_any_layout(make):
    weight = torch.nn.Parameter(make())
    trained = fit(weight, torch_adamw([weight], lr=0.1).step)
    torch.testing.assert_close(trained, by_torchs_default(make))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad])
def test_a_users_fused_optimizer_trains_a_slice(kind):
    weight = torch.nn.Parameter(LAYOUTS["columns"]())
    ours = ScheduledOptimizer("main", kind([weight], lr=0.1, fused=True), 0.1, [], direct=False)
    trained = fit(weight, lambda: ours.step(None))
    torch.testing.assert_close(trained, by_torchs_default(LAYOUTS["columns"], kind))


@pytest.mark.parametrize("what", ["weight", "gradient", "loaded state"])
def test_a_layout_may_change_during_the_run(what):
    def make():
        return torch.arange(48.0).sin().view(6, 8)

    def by_columns(tensor):
        return tensor.t().contiguous().t() if tensor.ndim else tensor

    weight = torch.nn.Parameter(make())
    ours = ScheduledOptimizer("main", torch_adamw([weight], lr=0.1), 0.1, [], direct=True)

    def change():
        if what == "gradient":
            weight.grad = by_columns(weight.grad)
        elif what == "weight" and ours.optimizer.state:
            weight.data = by_columns(weight.data)
        elif what == "loaded state":
            ours.load(map_tensors(by_columns, ours.optimizer.state_dict()))

    trained = fit(weight, lambda: ours.step(None), change)
    torch.testing.assert_close(trained, by_torchs_default(make))
