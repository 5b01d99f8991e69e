"""A short run has the whole schedule, drawn over fewer updates."""

from dataclasses import replace

import pytest
from pytest import approx

from runner.base.errors import show
from runner.config.short_runs import shorten, shortest_share, why_not_shorter
from runner.hydra_app.command_line import CommandLine


def job(*words):
    """1,600 updates, in 16 epochs."""
    lengths = ("trainer.batch_size=10", "trainer.max_epochs=16", "optimizer.lr=1")
    sized = CommandLine([*lengths, *words]).job().sized(1000, 8)
    return replace(sized, steps=range(sized.timeline.total_steps))


def quarter(*words):
    keys = shorten(job(*words), 0.25)
    return job(*words, *(f"{key}={show(value)}" for key, value in keys.items()))


@pytest.mark.parametrize(
    "words",
    [
        "scheduler=one_cycle",
        "scheduler=cosine scheduler.warmup=200",
        "scheduler=linear scheduler.warmup=2ep scheduler.length=1200",
        "scheduler=wsd scheduler.warmup=16000tok scheduler.decay=4ep",
        "scheduler=multistep scheduler.milestones=[400,8ep,75%]",
        "scheduler=cosine_with_restarts scheduler.warmup=0",
        "scheduler=inverse_sqrt scheduler.warmup=0",
        "scheduler=inverse_sqrt scheduler.warmup=80 scheduler.timescale=1ep",
        "scheduler=sequence scheduler.phases=[{name:cosine,length:800,warmup:1ep},"
        "{name:linear,warmup:0}]",
    ],
)
def test_a_quarter_run_has_the_full_runs_rate_at_every_fourth_update(words):
    full, short = job(*words.split()).schedules().main, quarter(*words.split()).schedules().main
    assert (full.end, short.end) == (1600, 400)
    assert [short(t) for t in range(400)] == approx([full(4 * t) for t in range(400)])


def test_a_groups_own_schedule_shrinks_too():
    group = "param_groups={head:{match:[a],scheduler:{name:linear,warmup:400}}}"
    assert str(quarter(group).param_groups["head"].scheduler.shared.warmup) == "100"


@pytest.mark.parametrize("word", ["scheduler=plateau", "trainer.early_stopping=3"])
def test_a_patience_lasts_the_same_share_of_a_short_run(word):
    assert str(quarter(word).trainer.eval_every) == "25"
    assert shortest_share(job(word, "trainer.eval_every=4")) == 0.25


@pytest.mark.parametrize(
    "words",
    [
        "scheduler=piecewise scheduler.spec=0.1:100,0.01",
        "scheduler=torch scheduler.name=StepLR scheduler.args.step_size=100",
        "trainer.max_steps=30",
    ],
)
def test_what_cannot_be_shrunk_runs_at_full_length(words):
    assert shortest_share(job(*words.split())) == 1
    assert why_not_shorter(job(*words.split()))
    assert why_not_shorter(job()) is None
