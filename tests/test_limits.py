"""Input past a limit is refused, and a large sweep does no needless work."""

import resource
from pathlib import Path

import pytest

from runner.schedules.group_schedules import Schedules

from support import launch, toy

ALIASES = "a0: &a0 [1, 1]\n" + "".join(
    f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30)
)
DOUBLING = "a0: x\n" + "".join(
    f"a{n}: ${{model.a{n - 1}}}${{model.a{n - 1}}}\n" for n in range(1, 60)
)
TOO_MUCH = {
    "cycle": ("a: &a [*a]", "inside &a itself"),
    "aliases": (ALIASES, "limits.config_values"),
    "merges": ("a: &a {b: {<<: *a}}", "inside &a itself"),
    "references": (DOUBLING, "limits.config_values"),
    "nesting": ("a: " + "[" * 500 + "]" * 500, "32 levels"),
    "nested aliases": (
        "a0: &a0 1\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 300)),
        "32 levels",
    ),
    "length": ("a: [" + "1," * 200_000 + "]", "limits.config_values"),
}
TOO_MANY = {
    "seed=range(1000000000000)": "limits.jobs",
    "seed=shuffle(range(1000000000))": "limits.jobs",
    "seed=range(3000) optimizer.lr=range(1,3000)": "limits.jobs",
    "seed=range(0,5,0)": "step of 0",
    "model.a=" + "[" * 500 + "]" * 500: "32 levels",
}


def capped(*words):
    """In a process of its own, since a failure would take all memory."""

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (4 * 2**30,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60,) * 2)

    return launch(*words, preexec_fn=cap)


def option(text):
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/big.yaml").write_text(f"_target_: parts.anything\n{text}")
    return "model=big"


@pytest.mark.parametrize("name", TOO_MUCH)
def test_yaml_past_a_limit_is_refused(name):
    text, message = TOO_MUCH[name]
    result = capped(option(text))
    assert (result.status, message in result.err) == (2, True), result.err[-500:]


@pytest.mark.parametrize("words", TOO_MANY, ids=lambda words: words[:40])
def test_a_sweep_past_a_limit_is_refused(words):
    result = capped("-m", *words.split())
    assert (result.status, TOO_MANY[words] in result.err) == (2, True), result.err[-500:]


def test_a_stored_config_past_a_limit_is_skipped(train):
    run = train()
    (run.folder / "config.yaml").write_text(ALIASES)
    assert "larger than 100,000 values" in capped("compare", run.folder).err


def test_the_keys_move_the_limits(train, sweep):
    assert "makes 3 jobs" in sweep("seed=0,1,2", "limits.jobs=2", status=2).err
    assert len(sweep("seed=0,1,2", "limits.jobs=3").runs) == 3
    word = option("a: &a [" + "1," * 200 + "]\nb: *a\nc: " + "[" * 31 + "]" * 31)
    assert "larger than 400" in train(word, "limits.config_values=400", status=2).err
    assert train(word, "limits.config_values=500").summary["steps"] == 6


def test_a_long_sweep_is_planned_without_visiting_every_step(cli, monkeypatch, interrupt):
    visits, at = [], Schedules.at
    monkeypatch.setattr(Schedules, "at", lambda self, t: visits.append(t) or at(self, t))
    interrupt(1)
    words = ("scheduler=wsd", "scheduler.warmup=10", "scheduler.decay=10%,20%,30%")
    result = cli("-m", *toy(*words, "trainer.max_steps=1000000", "sweep.stack=false"))
    # 700,001 updates are shared by three, and 100,000 more by two.
    assert "1,499,998 are computed for their 3,000,000" in result.out
    assert len(visits) < 100_000


def test_a_trunk_longer_than_is_compared_at_once_gives_the_lone_runs(train, sweep, monkeypatch):
    monkeypatch.setattr("runner.training.train._STEPS_COMPARED_AT_ONCE", 4)
    words = (
        "scheduler=wsd",
        "scheduler.warmup=0",
        "trainer.max_steps=20",
        "model._target_=parts.net",
    )
    together = sweep(*words, "scheduler.decay=2,4")
    assert "go on alone" not in together.err
    assert together.run(1).record == train(*words, "scheduler.decay=4").record


@pytest.mark.parametrize(("kept", "loads"), [(None, 2), (-1, 4)], ids=["small", "large"])
def test_a_sweep_does_not_load_its_data_for_each_job(sweep, monkeypatch, kept, loads):
    if kept:
        monkeypatch.setattr("runner.training.data_cache._KEPT_BYTES", kept)
    sweep("data._target_=awkward.counted", "seed=0,1,2,3", "data.size=8,12")
    assert len(Path("loads.log").read_text().split()) == loads
