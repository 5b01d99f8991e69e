import json
import math

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from runner.base.errors import ConfigError
from runner.schedules.config import read_scheduler
from runner.schedules.units import duration

from support import TESTS


def cases(name):
    return json.loads((TESTS / "reference" / f"{name}.json").read_text())


def schedule(name, total, peak=1.0, per_epoch=1, scale=1, **keys):
    scheduling = read_scheduler("scheduler", {"_target_": f"runner.schedules.{name}", **keys})
    return scheduling.bind(peak, total, per_epoch, scale)


def rates(*arguments, **keys):
    built = schedule(*arguments, **keys)
    return [built(t) for t in range(built.end)]


def theirs(make, total, peak):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=peak)
    scheduler, found = make(optimizer), []
    for _ in range(total):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return approx(found, rel=1e-9, abs=1e-15)


@pytest.mark.parametrize("case", cases("schedules"), ids=lambda case: case["source"])
def test_a_run_logs_the_reference_rates(train, case):
    size, epochs = 4 * case["updates_per_epoch"], case["epochs"]
    run = train(*case["overrides"], f"data.size={size}", f"trainer.max_epochs={epochs}")
    assert run.column("lr") == approx(case["lr"], rel=case["rtol"], abs=1e-18)
    assert run.summary["status"] == "completed"


def after_each(built, values):
    found = []
    for step, value in enumerate(values, start=1):
        built.observe(step, {"val/loss": value})
        found.append(built(step))
    return found


@pytest.mark.parametrize("case", cases("plateau"))
def test_plateau_matches_the_reference(case):
    keys = {k: case[k] for k in ("mode", "factor", "patience", "threshold", "threshold_mode")}
    built = schedule("plateau", 100, case["peak"], **keys)
    assert after_each(built, case["metrics"]) == case["lr_after_each"]


@st.composite
def shapes(draw):
    total = draw(st.integers(4, 120))
    return total, draw(st.integers(0, total // 2)), draw(st.floats(1e-5, 1))


@given(shapes(), st.sampled_from(["linear", "cosine", "constant", "inverse_sqrt"]))
def test_curves_match_transformers(shape, name):
    total, warmup, peak = shape
    kind = "constant_with_warmup" if name == "constant" else name
    expected = theirs(lambda o: transformers.get_scheduler(kind, o, warmup, total), total, peak)
    assert rates(name, total, peak, warmup=warmup) == expected


@given(shapes(), st.floats(0.5, 4))
def test_polynomial_matches_transformers(shape, power):
    total, warmup, peak = shape
    make = transformers.get_polynomial_decay_schedule_with_warmup
    expected = theirs(lambda o: make(o, warmup, total, peak / 50, power), total, peak)
    assert rates("polynomial", total, peak, warmup=warmup, power=power, min_lr="2%") == expected


@given(shapes(), st.sampled_from([1, 2, 4]))
def test_restarts_match_transformers(shape, cycles):
    total, warmup, peak = shape
    make = transformers.get_cosine_with_hard_restarts_schedule_with_warmup
    expected = theirs(lambda o: make(o, warmup, total, cycles), total, peak)
    assert rates("cosine_with_restarts", total, peak, warmup=warmup, cycles=cycles) == expected


@given(shapes(), st.sampled_from(["linear", "cos", "1-sqrt"]))
def test_wsd_matches_transformers(shape, fall):
    total, warmup, peak = shape
    decay, kind = total // 3, fall.replace("cos", "cosine")
    make = transformers.get_wsd_schedule
    expected = theirs(lambda o: make(o, warmup, decay, total, decay_type=kind), total, peak)
    assert rates("wsd", total, peak, warmup=warmup, decay=decay, annealing_func=fall) == expected


@given(shapes(), st.sampled_from(["cos", "linear"]))
def test_one_cycle_matches_a_torch_cycle_one_step_longer(shape, fall):
    total, warmup, peak = shape[0], shape[1] + 1, shape[2]

    def make(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(
            optimizer, peak, total + 1, pct_start=(warmup + 1) / (total + 1), anneal_strategy=fall
        )

    keys = {"start_lr": "4%", "min_lr": "0.0004%", "warmup_func": fall, "annealing_func": fall}
    assert rates("one_cycle", total, peak, warmup=warmup, **keys) == theirs(make, total, peak)


@given(shapes(), st.lists(st.integers(1, 100), max_size=4), st.floats(0.05, 1))
def test_multistep_and_exponential_match_torch(shape, milestones, gamma):
    total, _, peak = shape
    kinds = torch.optim.lr_scheduler
    expected = theirs(lambda o: kinds.MultiStepLR(o, milestones, gamma), total, peak)
    assert rates("multistep", total, peak, milestones=milestones, gamma=gamma) == expected
    expected = theirs(lambda o: kinds.ExponentialLR(o, 0.01 ** (1 / total)), total, peak)
    assert rates("exponential", total, peak, min_lr="1%") == expected


@given(
    st.lists(st.floats(0.1, 5), min_size=1, max_size=25),
    st.sampled_from(["min", "max"]),
    st.sampled_from(["rel", "abs"]),
    st.integers(0, 3),
    st.integers(0, 2),
)
def test_plateau_matches_torch(values, mode, threshold_mode, patience, cooldown):
    keys = {"mode": mode, "factor": 0.5, "patience": patience, "threshold": 0.0371}
    keys |= {"threshold_mode": threshold_mode, "cooldown": cooldown}
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, eps=0, **keys)
    expected = [scheduler.step(value) or optimizer.param_groups[0]["lr"] for value in values]
    assert after_each(schedule("plateau", 100, **keys), values) == expected


def test_plateau_cuts_on_a_flat_negative_metric():
    found = after_each(schedule("plateau", 100, patience=2), [-1] * 8)
    assert found == approx([1, 1, 1, 0.1, 0.1, 0.1, 0.01, 0.01])


def test_plateau_never_cuts_during_warmup():
    found = after_each(schedule("plateau", 100, patience=0, warmup=4), [1] * 6)
    assert found == approx([0.25, 0.5, 0.75, 1, 0.1, 0.01])


NAMES = ["constant", "linear", "cosine", "cosine_with_restarts", "one_cycle", "multistep"]
NAMES += ["plateau", "polynomial", "exponential", "inverse_sqrt", "wsd"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("total", "warmup"), [(5, 0), (5, 5), (1, 0), (1, 1)])
def test_a_phase_of_length_zero_gives_finite_rates(name, total, warmup):
    keys = {"decay": 0} if name == "wsd" else {}
    found = rates(name, total, warmup=warmup, min_lr="1%", **keys)
    assert len(found) == total
    assert all(0 <= rate <= 1 for rate in found)


@pytest.mark.parametrize("name", NAMES)
def test_the_rate_holds_after_the_schedules_length(name):
    assert len(set(rates(name, 20, length=10, min_lr="1%")[10:])) == 1


def test_a_floor_rescales_the_curve_rather_than_clipping_it():
    assert rates("cosine", 10, warmup=2, min_lr=0.1)[6] == approx(0.55)


def test_lr_scale_multiplies_every_rate():
    assert rates("linear", 4, scale=3, warmup=1, start_lr=0.1, min_lr=0.4) == approx(
        [0.3, 3, 2.4, 1.8]
    )


def test_restarts_decay_their_peak():
    assert rates("cosine_with_restarts", 4, cycles=2, peak_decay=0.5) == approx([1, 0.5, 0.5, 0.25])


def test_one_cycle_takes_exponents():
    keys = {"warmup_func": "linear", "annealing_func": "1-sqrt", "warmup_exp": 2}
    found = rates("one_cycle", 6, warmup=2, annealing_exp=3, **keys)
    assert found[:4] == approx([0, 0.25, 1, 0.125])


def test_warmup_of_a_staircase_follows_its_own_rate():
    assert rates("piecewise", 5, spec="1:2, 0.1", warmup=4) == approx([0, 0.25, 0.05, 0.075, 0.1])


@pytest.mark.parametrize(
    ("text", "steps"),
    [("30%", 3), (0.3, 3), (0.7, 7), ("1e1", 10), (1e1, 10), ("2ep", 6), ("0.5ep", 2), ("1%", 1)],
)
def test_durations_round_up_in_exact_arithmetic(text, steps):
    assert duration(text).steps(10, 3) == steps


@pytest.mark.parametrize(
    ("spec", "entry"),
    [
        ("0.1:10, 0.01:5", "0.01:5"),
        ("0.1, 0.01:5", "0.01:5"),
        ("-0.1:5", "-0.1:5"),
        ("nan:5", "nan:5"),
        ("0.1:5:6", "0.1:5:6"),
        ("0.1:50%, 0.2:3", "0.2:3"),
    ],
)
def test_a_bad_piecewise_entry_is_named(spec, entry):
    with pytest.raises(ConfigError, match=f"entry '{entry}'"):
        schedule("piecewise", 20, spec=spec)


def test_an_unquoted_spec_is_one_schedule_that_announces_changes_and_ends_the_run(train):
    run = train("scheduler=piecewise", "scheduler.spec=0.1:2, 0.01:4")
    assert run.column("lr") == [0.1, 0.1, 0.01, 0.01]
    assert "lr is 0.01 from step 3" in run.out
    assert "ends the run there" in run.out


def test_a_plain_number_is_a_constant_spec(train):
    assert set(train("scheduler=piecewise", "scheduler.spec=0.0005").column("lr")) == {0.0005}
    assert rates("piecewise", 2, spec=0.0005) == [0.0005] * 2


@pytest.mark.parametrize(
    ("target", "expected"), [("triangle", [0, 0.5, 1, 0.5]), ("square", [1, 15 / 16, 0.75, 7 / 16])]
)
def test_the_shared_keys_work_around_a_users_curve(train, target, expected):
    run = train(
        f"scheduler._target_=parts.{target}",
        *("scheduler.warmup=2", "scheduler.min_lr=0.5", "optimizer.lr=1", "trainer.max_steps=6"),
    )
    assert run.column("lr") == approx([0, 0.5, *(0.5 + factor / 2 for factor in expected)])


def test_the_logged_rate_is_that_of_its_own_update(train):
    run = train(
        *("scheduler=cosine_with_restarts", "scheduler.cycles=2", "scheduler.warmup=0"),
        *("optimizer.lr=1", "trainer.max_steps=8"),
    )
    assert run.column("lr")[3] == approx((1 + math.cos(0.75 * math.pi)) / 2)


def test_an_error_in_a_phase_of_a_groups_schedule_names_its_key():
    phases = [{"name": "linear", "warmup": 9}]
    keys = {"_target_": "runner.schedules.sequence", "phases": phases}
    with pytest.raises(ConfigError, match=r"^param_groups\.head\.scheduler\.phases\.0\.warmup=9 "):
        read_scheduler("param_groups.head.scheduler", keys).bind(1, 4, 4)
