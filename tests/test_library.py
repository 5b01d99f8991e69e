import io
import json
import math
import shlex
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pytest import approx

import runner
from runner.optim import Scheduler, SchedulerGroup
from runner.schedules import build

from support import at, toy


def sgd(*rates):
    groups = [{"params": [torch.zeros(1, requires_grad=True)], "lr": rate} for rate in rates]
    return torch.optim.SGD(groups)


def follow(optimizer, scheduler, metrics):
    rates = []
    for metric in metrics:
        rates.append([float(group["lr"]) for group in optimizer.param_groups])
        optimizer.step()
        scheduler.step(metric)
    return rates


def test_a_curve_is_a_plain_function():
    rate = build("linear", total_steps=6, peak=2, warmup=2)
    assert [rate(t) for t in range(8)] == [0, 1, 2, 1.5, 1, 0.5, 0, 0]


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("cosin", {}, "Did you mean cosine"),
        ("cosine", {"warmpu": 1}, "warmup"),
        ("cosine", {"warmup": "1ep"}, "steps_per_epoch"),
        ("cosine", {"peak": -1}, "negative"),
    ],
)
def test_bad_arguments_raise_a_value_error(name, keys, message):
    with pytest.raises(ValueError, match=message):
        build(name, total_steps=10, **keys)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_scheduler_keeps_the_groups_ratio(kind):
    optimizer = sgd(kind(1.0), kind(0.1))
    scheduler = Scheduler(optimizer, build("linear", total_steps=4, peak=1, warmup=0))
    assert isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)
    expected = [approx([rate, rate / 10]) for rate in (1, 0.75, 0.5, 0.25)]
    assert follow(optimizer, scheduler, [None] * 4) == expected


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("stop", range(6))
def test_a_group_of_schedulers_continues_from_its_state(stop):
    plateau = build("plateau", total_steps=9, peak=1, patience=2)

    def fresh():
        first, second = sgd(1), sgd(2)
        steps = Scheduler(second, lambda t: 2 / (1 + t))
        return first, SchedulerGroup(Scheduler(first, plateau), steps)

    optimizer, group = fresh()
    before = follow(optimizer, group, [-1] * stop)
    torch.save(group.state_dict(), saved := io.BytesIO())
    optimizer, group = fresh()
    group.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert group.get_last_lr()[1] == 2 / (1 + stop)
    assert before + follow(optimizer, group, [-1] * (6 - stop)) == [[1]] * 4 + [[0.1]] * 2


def test_a_curve_serves_torchs_lambda_scheduler_and_its_state_can_be_saved():
    optimizer = sgd(2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, build("linear", total_steps=4, warmup=0)
    )
    assert follow(optimizer, scheduler, [None] * 3) == [[2], [1.5], [1]]
    torch.save(scheduler.state_dict(), saved := io.BytesIO())
    assert torch.load(io.BytesIO(saved.getvalue()), weights_only=True)["last_epoch"] == 3


def test_a_curve_without_a_peak_takes_the_optimizers_and_so_does_an_added_group():
    optimizer = sgd(4)
    scheduler = Scheduler(optimizer, build("linear", total_steps=4, warmup=0, min_lr=1.0))
    assert follow(optimizer, scheduler, [None]) == [[4]]
    optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 2})
    assert follow(optimizer, scheduler, [None] * 2)[1] == [2.5, 1.25]


@pytest.mark.parametrize(
    ("words", "runs", "swept"),
    [
        ("scheduler._target_=parts.square", 9, "optimizer.lr"),
        ("scheduler=piecewise scheduler.spec=0.1", 27, "optimizer.lr"),
        ("param_groups.a={match:[*.bias],lr:0.01}", 27, "lr_scale"),
    ],
)
def test_find_lr_prints_a_sweep_of_the_set_up_that_it_tried(cli, words, runs, swept):
    printed = shlex.split(cli("find-lr", *toy(*words.split())).out.splitlines()[-1])[4:]
    assert printed[-2].startswith(swept)
    assert f"take {runs} runs" in cli("preview", *printed).out


def test_run_returns_the_summary_and_raises_on_bad_config():
    summary = runner.run(*toy("scheduler=cosine"))
    assert summary == {**at(summary["folder"]).summary, "folder": summary["folder"]}
    assert (summary["status"], summary["steps"]) == ("completed", 6)
    with pytest.raises(ValueError, match="negative"):
        runner.run("optimizer.lr=-1")


falls, powers = st.sampled_from(["linear", "cos", "1-sqrt"]), st.floats(0.01, 50)
shares = st.integers(0, 100).map("{}%".format)
durations = shares | st.integers(0, 40) | st.sampled_from(["0.5ep", "2ep"])
CURVES = {
    **dict.fromkeys(["constant", "constant_with_warmup", "linear", "cosine", "exponential"], {}),  # noqa: RUF024
    "polynomial": {"power": powers},
    "inverse_sqrt": {"timescale": st.integers(1, 99)},
    "cosine_with_restarts": {"cycles": st.integers(1, 99), "peak_decay": st.floats(0, 1)},
    "wsd": {"decay": durations, "annealing_func": falls},
    "multistep": {"milestones": st.lists(durations, max_size=3), "gamma": st.floats(0, 1)},
    "plateau": {"patience": st.integers(0, 2)},
    "one_cycle": {
        "warmup_func": falls,
        "annealing_func": falls,
        "warmup_exp": powers,
        "annealing_exp": powers,
    },
}
COMMON = {"warmup": durations, "start_lr": shares, "min_lr": shares, "length": durations}
COMMON["interval"] = st.sampled_from(["step", "epoch"])


@pytest.mark.filterwarnings("ignore:scheduler")
@pytest.mark.parametrize("name", [*CURVES, "piecewise", "sequence"])
@settings(max_examples=40)
@given(st.data(), st.integers(1, 80), st.integers(1, 12), st.floats(0, 1e6))
def test_rates_are_finite_and_between_zero_and_the_peak(name, data, total, per_epoch, peak):
    def keys_for(curve):
        return data.draw(st.fixed_dictionaries({}, optional={**COMMON, **CURVES.get(curve, {})}))

    keys = keys_for(name)
    if name == "piecewise":
        keys["spec"] = f"{peak / 3}:2, {peak}:5, 0"
    if name == "sequence":
        curves = data.draw(st.lists(st.sampled_from(sorted(CURVES)), min_size=2, max_size=2))
        keys = {
            "phases": [{"warmup": 0, **keys_for(c), "name": c, "length": "50%"} for c in curves]
        }
    try:
        rate = build(name, total_steps=total, peak=peak, steps_per_epoch=per_epoch, **keys)
    except ValueError as error:
        assume(not isinstance(error, runner.base.errors.ConfigError))
        raise
    for t in range(total + 3):
        assert math.isfinite(rate(t))
        assert 0 <= rate(t) <= peak
        rate.under(peak).observe(t + 1, {"val/loss": 1.0})


@pytest.mark.figures
def test_find_lr_suggests_a_rate_near_the_best_of_the_study(cli):
    result = cli("find-lr", "hydra.run.dir=range")
    reading = json.loads(Path("range/find_lr.json").read_text())
    # The best rates in benchmarks/tables/cnn.csv are near 0.04.
    assert 0.04 / 5 <= reading["suggestion"] <= 0.04 * 5
    assert "blew up" in result.out
    assert len(reading["rates"]) < 400
    assert reading["smoothed"][-1] > 4 * min(reading["smoothed"])
    assert Path("range/find_lr.png").exists()
    words = shlex.split(result.out.splitlines()[-1])[4:]
    assert "27 runs" in cli("preview", *words).out


def test_find_lr_checks_the_datas_target_before_it_calls_it(cli):
    result = cli("find-lr", "data._target_=parts.table", "logger=none")
    assert (result.status, "needs a value for train" in result.err) == (2, True)
