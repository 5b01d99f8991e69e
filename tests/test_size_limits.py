"""Input past a limit is refused, and a large sweep does no needless work."""

import json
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


def option(text, name="big"):
    Path("conf/model").mkdir(parents=True, exist_ok=True)
    Path(f"conf/model/{name}.yaml").write_text(f"_target_: parts.anything\n{text}")
    return f"model={name}"


EACH_COMMAND = """
import io, json, resource, sys
from runner.cli import main

resource.setrlimit(resource.RLIMIT_AS, (4 * 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60,) * 2)
results = []
for words in json.loads(sys.argv[1]):
    sys.stderr = io.StringIO()
    results.append([main(words), sys.stderr.getvalue()])
print(json.dumps(results))
"""


@pytest.mark.slow
def test_input_past_a_limit_is_refused(train):
    """In a process of its own with capped memory and time, which a failure would use up."""
    cases = [([option(text, f"m{n}")], error) for n, (text, error) in enumerate(TOO_MUCH.values())]
    cases += [(["-m", *words.split()], error) for words, error in TOO_MANY.items()]
    stored = train().folder
    (stored / "config.yaml").write_text(ALIASES)
    cases.append((["compare", str(stored)], "larger than 100,000 values"))
    Path("each_command.py").write_text(EACH_COMMAND)
    done = launch(json.dumps([words for words, _ in cases]), module="each_command")
    results = json.loads(done.out.splitlines()[-1])
    for (words, error), (status, printed) in zip(cases, results, strict=True):
        assert (status, error in printed) == (2, True), (words[-1][:40], printed[-500:])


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
