"""IterableDatasets."""

from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import torch

from runner import data

from support import largest_gap

STREAM = ("data._target_=cooking.stream", "trainer.max_steps=20", "trainer.precision=fp64")


def reads():
    count = len(Path("reads").read_text())
    Path("reads").unlink()
    return count


@pytest.mark.parametrize("kind", ["Plain", "Lossy", "Stateful"])
def test_a_stream_resumes_bit_for_bit_in_any_pass(train, interrupt, kind):
    words = (*STREAM, f"data.kind={kind}")
    whole = train(*words)
    for step in (3, 7, 8, 15, 17, 18):
        interrupt(step)
        stopped = train(*words, folder="broken", status=130)
    assert train(*words, folder="broken").record == whole.record
    assert ("examples again" in stopped.out) == (kind != "Stateful")
    assert "not exact" not in stopped.err


def test_a_stream_with_a_state_is_not_read_again(train, interrupt):
    words = (*STREAM, "data.kind=Stateful", "data.size=5000", "trainer.max_steps=200")
    interrupt(198)
    train(*words, folder="run", status=130)
    assert reads() > 4 * 198
    train(*words, folder="run")
    assert reads() < 100


def test_accumulation_stacks_and_forks_take_the_same_examples(train, sweep):
    whole = train(*STREAM, "scheduler=wsd", "scheduler.decay=50%")
    split = ("trainer.batch_size=1", "trainer.gradient_accumulation_steps=4")
    assert (
        largest_gap(
            train(*STREAM, "scheduler=wsd", "scheduler.decay=50%", *split).weights, whole.weights
        )
        < 1e-12
    )
    grid = (*STREAM, "scheduler=wsd", "scheduler.decay=10%,25%,50%")
    forked, stacked = sweep(*grid, "sweep.stack=false"), sweep(*grid, "sweep.stack=true")
    assert "share their first" in forked.out
    assert forked.run(2).record == whole.record
    assert stacked.run(2).summary["stack"]
    assert largest_gap(stacked.run(2).weights, whole.weights) < 1e-12
    assert train(*STREAM, "seed=1").column("train/cur_loss") != whole.column("train/cur_loss")


def test_a_stream_may_reuse_its_buffer(train):
    assert train(*STREAM, "data.kind=Refills").record == train(*STREAM, "data.kind=Stateful").record


def test_the_running_loss_is_that_since_the_last_evaluation(train):
    run = train(*STREAM, "trainer.eval_every=10")
    assert run.column("train/loss")[-1] == pytest.approx(
        sum(run.column("train/cur_loss")[10:]) / 10
    )


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (STREAM[:1], "trainer.max_steps=1000"),
        ((*STREAM, "scheduler.warmup=1ep"), "no epochs"),
        ((*STREAM, "trainer.sampler=balanced"), "cannot be counted or drawn"),
        ((*STREAM, "data.size=0"), "empty stream"),
        ((*STREAM, "data.val=false", "trainer.select=best"), "Return a 'val'"),
    ],
)
def test_a_mistake_is_refused_before_training(train, words, named):
    run = train(*words, status=2)
    assert named in run.err
    assert not run.folder.exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_text_stream_gives_each_window_once_and_goes_on_from_its_state(monkeypatch, encoding):
    monkeypatch.setattr("runner.data.builtin.text_stream._BLOCK", 400)
    lines = [f"{number:04}\n" for number in range(500)]
    Path("texts").mkdir()
    for name, own in (("a", lines[:300]), ("b", lines[300:])):
        Path(f"texts/{name}.txt").write_text("".join(own), encoding, newline="\r\n")

    def texts(pairs):
        return [bytes([*x.tolist(), y[-1]]).decode() for x, y in pairs]

    parts = data.text_stream("texts", context=4)
    first = texts(islice(iterator := iter(parts["train"]), 190))
    again = data.text_stream("texts", context=4)["train"]
    again.load_state_dict(dict(parts["train"].state_dict()))
    torch.manual_seed(0)
    rest = texts(iterator)
    torch.manual_seed(0)
    assert texts(again) == rest
    assert Counter(first + rest + texts(parts["val"]) + texts(parts["test"])) == Counter(lines)
    assert first != sorted(first)
