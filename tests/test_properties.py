"""What must hold for any sweep, any ranking, any pair of configs and any text that we parse."""

import gzip
import struct
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from runner import data
from runner.analysis.ranking import compare
from runner.analysis.statistics import compare_with_best
from runner.base.errors import ConfigError
from runner.config.job import read_job
from runner.config.same_experiment import experiment_of, flatten
from runner.config.sections import CompareKeys
from runner.data.builtin.mnist import read_idx
from runner.report.comparison_files import as_json
from runner.schedules.piecewise_constant import parse_spec
from runner.schedules.units import duration, rate
from runner.schema.keys import Invalid
from runner.store.results import collect

from made_up import write_run
from support import PROJECT

few = settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
PARTS = [
    ["data.val=6", "data._target_=parts.noisy", "data._target_=awkward.own_noise"],
    ["model=linear", "model._target_=parts.net"],
    ["task=classification", "task._target_=awkward.noisy_closure"],
    ["seed=3", "callbacks.c._target_=parts.Average", "callbacks.c._target_=awkward.Shakes"],
]


@few
@given(st.tuples(*map(st.sampled_from, PARTS)), st.permutations([1, 3, 5]), st.booleans())
def test_a_run_is_the_same_alone_and_anywhere_in_a_sweep(train, sweep, parts, decays, shared):
    words = (*parts, "scheduler=wsd", "scheduler.warmup=1", "trainer.max_steps=9")
    listed = ",".join(map(str, decays))
    together = sweep(*words, f"scheduler.decay={listed}", f"sweep.share_prefix={shared}")
    for place in (0, 2):
        assert (
            together.run(place).record == train(*words, f"scheduler.decay={decays[place]}").record
        )


SCORES = st.dictionaries(st.integers(1, 4), st.integers(0, 9).map(float))


@given(st.lists(st.tuples(st.integers(0, 9), SCORES), min_size=2, max_size=5), st.data())
def test_seeds_that_only_one_entry_has_change_no_order_and_no_verdict(entries, more):
    scores = [{0: float(first), **rest} for first, rest in entries]
    extra = [
        own | {10 * (n + 1) + seed: 9 * v - 40 for seed, v in more.draw(SCORES).items()}
        for n, own in enumerate(scores)
    ]
    before, after = (
        [(i, g.verdict, g.p_value) for i, g in compare_with_best(s, 1)] for s in (scores, extra)
    )
    assert before == after


RUNS = st.tuples(
    st.sampled_from(["cosine", "linear", "wsd"]),
    st.sampled_from([0.1, 0.2]),
    st.integers(0, 2),
    st.integers(1, 3),
)


@settings(max_examples=20)
@given(st.lists(RUNS, min_size=2, max_size=10), st.randoms())
def test_the_order_of_folders_changes_nothing(runs, random):
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, str(number)) for number in range(len(runs))]
        for folder, (*keys, score) in zip(folders, runs, strict=True):
            write_run(folder, *keys, val=score, steps=2)
        orders = folders, random.sample(folders, len(folders))
        first, second = (as_json(compare(collect(order), CompareKeys())) for order in orders)
    assert first == second


BASE = {
    "data._target_": "runner.data.mnist1d",
    "model._target_": "runner.models.cnn",
    "task._target_": "runner.tasks.classification",
    "optimizer": {"_target_": "runner.optim.sgd", "lr": 0.1},
    "scheduler": {"_target_": "runner.schedules.cosine", "warmup": 2},
    "trainer.batch_size": 10,
}
# From the table in docs/resuming.md. The run has 10 epochs of 10 updates.
SAME = dict(
    flatten(
        yaml.safe_load("""
logger: {mode: disabled, every: 3, name: x}
trainer: {
  checkpoint_every: 5, keep_checkpoints: [5], save: trainable, num_workers: 2, stop_if_dead: true,
  allow_code_change: true, device: cpu, compile: true, tf32: true, deterministic: true,
  parallel: fsdp}
sweep: {fail_fast: true, stack: false, compile: true, share_prefix: false, workers: 2}
compare: {metric: val/acc, mode: max, tune: [], by: []}
study: {margin: 1, max_runs: 9, lr_range: [1, 2], reuse: [x], report: false, timeout: 5}
limits: {jobs: 5, config_values: 5}
# The data's fingerprint shows what these change.
trainer.group_duplicates: false
task.void_is_class: true
""")
    )
)
OTHER = dict(
    flatten(
        yaml.safe_load("""
seed: 1
lr_scale: 2
branch_from: x
optimizer: {lr: 0.2, momentum: 0}
model: {channels: 3, channel_axis: last}
task: {ignore_index: 9, class_weights: [1, 2], label_smoothing: 0.1}
scheduler: {warmup: 3, start_lr: 1%, min_lr: 1%, length: 50, interval: epoch}
trainer: {
  max_epochs: 3, max_steps: 7, batch_size: 4, gradient_accumulation_steps: 2, clip_grad_norm: 1,
  shuffle: false, drop_last: true, precision: bf16, val_fraction: 0.2, test_fraction: 0.2,
  eval_every: 3, max_eval_batches: 1, sampler: balanced, ema: 0.9, select: best, early_stopping: 2}
""")
    )
)
OTHER |= {
    "param_groups": {"g": {"match": ["*"]}},
    "callbacks": {"c": {"_target_": "parts.Average"}},
}


def identity(*changes):
    config = OmegaConf.create()
    for key, value in (pair for change in (BASE, *changes) for pair in change.items()):
        OmegaConf.update(config, key, value, merge=False)
    return experiment_of(read_job(OmegaConf.to_container(config), examples=100)).identity


def test_the_table_is_tested_for_every_key():
    config = OmegaConf.to_container(OmegaConf.load(PROJECT / "conf/config.yaml"))
    # No key of these sections is part of a run.
    others = ("hydra", "defaults", "sweep.", "compare.", "study.", "limits.")
    keys = {key for key, _ in flatten(config) if not key.startswith(others)}
    idle = {"trainer.monitor": "val/acc", "trainer.monitor_mode": "max", "metrics": ["f1"]}
    of_averaging = {"trainer.ema_bias_correction": False, "trainer.recompute_batch_norm": False}
    assert keys <= {*SAME, *OTHER, *idle, *of_averaging}
    assert identity(idle, of_averaging) == identity()
    averaged = {"trainer.ema": 0.9}
    assert all(identity(averaged, {k: v}) != identity(averaged) for k, v in of_averaging.items())
    best = {"trainer.select": "best"}
    assert [identity(best, {k: v}) == identity(best) for k, v in idle.items()] == [0, 0, 1]
    assert [key for key, value in SAME.items() if identity({key: value}) != identity()] == []
    assert [key for key, value in OTHER.items() if identity({key: value}) == identity()] == []


# Some keys stand in for others, or have no effect beside them.
CHANGES = st.sets(
    st.sampled_from(sorted({*SAME, *OTHER} - {"trainer.max_epochs", "scheduler.length"})),
    max_size=4,
)


@given(CHANGES, CHANGES)
def test_two_configs_are_one_experiment_exactly_when_the_table_says_so(first, more):
    one, other = (
        identity({k: (SAME | OTHER)[k] for k in sorted(keys)}) for keys in (first, first | more)
    )
    assert (one == other) == (more - first).isdisjoint(OTHER)


def group(**keys):
    return {"param_groups": {"g": {"match": ["*bias"], **keys}}}


def curve(**keys):
    return group(scheduler={"name": "cosine", **keys})


ADAFACTOR = {
    "optimizer": {"_target_": "runner.optim.adafactor", "lr": 0.1},
    "scheduler": {"_target_": "runner.schedules.adafactor"},
}
MIXED = ADAFACTOR | group(scheduler="cosine", optimizer="sgd")
BORROWING = ADAFACTOR | group(scheduler="cosine", optimizer="sgd", lr="50%")


@pytest.mark.parametrize(
    ("shared", "one", "other", "same"),
    [
        ({}, {}, {"trainer.max_steps": 100}, True),
        ({}, {}, {"trainer.batch_size": 5, "trainer.gradient_accumulation_steps": 2}, True),
        ({}, {}, {"scheduler.warmup": "2%", "trainer.eval_every": "1ep"}, True),
        ({}, {}, {"task.ignore_index": -100, "trainer.drop_last": False}, True),
        ({"scheduler.length": 50}, curve(warmup="10%"), curve(warmup=10), True),
        ({"scheduler.length": 50}, curve(warmup="10%"), curve(warmup=5), False),
        ({}, curve(warmup="10%", length="50%"), curve(warmup=5, length=50), True),
        ({}, curve(warmup="10%", length=50), curve(warmup=10, length=50), False),
        ({}, group(lr=1, optimizer="sgd"), group(lr=1, optimizer={"name": "sgd", "lr": 5}), True),
        (ADAFACTOR, {}, {"lr_scale": 2, "optimizer.lr": 2}, True),
        (MIXED, {}, {"lr_scale": 2}, False),
        (MIXED, {}, {"optimizer.lr": 2}, True),
        (BORROWING, {}, {"optimizer.lr": 2}, False),
    ],
)
def test_spellings_are_one_experiment_if_they_train_alike(shared, one, other, same):
    assert (identity(shared, one) == identity(shared, other)) == same


@given(st.text("0123456789.eE+-%:, pochst_nafi٣") | st.text())
@example("9" * 5000)
@example("1." + "0" * 100_000 + "\n")
@example("0.1:" + "9" * 5000)
@example("1e999")
def test_any_text_is_a_value_or_a_clear_error(text):
    for parse in (duration, rate, parse_spec):
        with suppress(Invalid):
            assert parse(text) is not None


NUMBERS = st.sampled_from([0, 1, 2, 3, 255, 2**16, 2**31, 2**32 - 1])
IDX = st.builds(lambda *sizes: struct.pack(">4I", 0x803, *sizes), NUMBERS, NUMBERS, NUMBERS)
BIN = st.builds(
    lambda *start: struct.pack("<256I", *start, *[0] * 253),
    st.sampled_from([20240520, 20240801]),
    NUMBERS,
    NUMBERS,
)


@given(
    IDX | BIN | st.binary(max_size=20),
    st.binary(max_size=40),
    st.sampled_from([bytes, gzip.compress]),
    st.sampled_from(["uint8", "uint16", "int32", "int64"]),
)
def test_any_header_gives_data_or_a_clear_error(header, rest, saved, dtype):
    with tempfile.TemporaryDirectory() as root:
        (path := Path(root, "a.bin")).write_bytes(saved(header + rest))
        with suppress(ConfigError):
            assert read_idx(path, 3).size == len(header + rest) - 16
        with suppress(ConfigError):
            assert data.text(str(path), dtype=dtype)["train"][0][0].min() >= 0
