"""Reading a run's score from what its script printed."""

import math
import random

import pytest
from tqdm import tqdm

from runner.importers.printed_score import (
    Question,
    Score,
    find_score,
    printed_early,
    read_by_pattern,
)

KERAS = (
    "Epoch {n}/9\n\r 1/5 ━━━━━━━━━━━━━━━━━━━━ 0s 48ms/step - loss: 2.1\b\b\b\b\r"
    "\x1b[1m5/5\x1b[0m \x1b[32m━━━━━━━━━━━━━━━━━━━━\x1b[0m 0s {n}ms/step - loss: 2 - val_loss: {v}"
)


def lines(text):
    return text.replace(" ⏎ ", "\n")


@pytest.mark.parametrize(
    "text",
    [
        "val/loss=0.31",
        "val_loss: 0.5 ⏎ val_loss: 0.31",
        "step 5 | train loss 0.2 | val loss 0.31 | lr 1e-3",
        "Validation Loss: 3.1e-1.",
        "Validation loss after 10 epochs: 0.31",
        "val loss tensor(0.3100)",
        "val_loss: 0.50 -> 0.31",
        "val_loss: 31%",
        "Validation loss: ⏎ 0.31",
        *[f"{name} 0.31" for name in ("Val | Loss:", "[val] loss", "Loss/val", "val_loss │")],
        "valid | epoch 010 | loss 0.31",
        "Validation set: Average loss: 0.31, Accuracy: 91/100",
        "val_loss=0.9\rval_loss=0.31",
        "val_loss 0.31 ⏎ baseline val_loss 2.3",
        "val_loss 0.31 ⏎ val_loss=0.25 (best)",
        "val_loss 0.31 ⏎ Early stopping: val_loss 5 epochs without improvement",
        "val_loss=0.31 ⏎ loading ck/epoch=2-val_loss=0.25.ckpt",
        "val_loss=0.31 ⏎ loading ck/epoch=2-val_loss=0.25-v1.ckpt",
        "epoch 1 val_loss 0.90 ⏎ epoch 2 | best 0.90 | val_loss 0.31",
        "epoch 1 val_loss 0.90 ⏎ epoch 2 val_loss 0.31 (new best)",
        "epoch 1 val_loss 0.25 (best) ⏎ epoch 2 val_loss 0.31",
        "val_loss 0.9 ⏎ val_loss: Array(0.31, dtype=float32)",
        "val loss 0.31 ⏎ eval loss: 100%|#####| 10/10",
        "val_loss: 0.31 ⏎ wandb: Run summary: ⏎ wandb: val_loss 0.0",
        "val_loss 0.31 ⏎ best_val_loss 0.2 ⏎ best val loss 0.2 ⏎ val_loss_ema 0.1",
        "val_loss 0.31 ⏎ New best model (val_loss=0.2) ⏎ saved epoch=3-val_loss=0.25.ckpt",
        "val_loss 0.31 (best 0.2) ⏎ no improvement in val loss 5 epochs ⏎ ema val_loss=0.5",
        "val_loss=0.5 ⏎ final_val_loss=0.31",
        "monitor: val_loss ⏎ epoch 3 val_loss 0.3 ⏎ result: val_loss 0.3100",
        "val_loss 0.9 ⏎ Saving the best model ⏎ val_loss 0.31 ⏎ min val_loss 0.2",
        "val_loss 0.31, best val_loss 0.2",
    ],
)
def test_a_score_is_read_as_scripts_print_it(text):
    assert find_score(lines(text), "val/loss").value == 0.31


def test_a_metric_may_have_any_name():
    assert find_score(" * Acc@1 76.13 Acc@5 92.9 Acc@10 99", "Acc@1").value == 76.13
    assert find_score("interval loss 0.2\ntest loss 0.1\nloss 0.3", "val/loss") is None
    assert find_score("val_loss=0.2\nval_loss=inf", "val/loss").value == math.inf


@pytest.mark.parametrize(
    ("text", "offered"),
    [
        ("val_loss 0.31 ⏎ restored val_loss 0.25", [0.31, 0.25]),
        ("val_loss 0.9 ⏎ val_loss 0.31 (best)", [0.9, 0.31]),
        ("epoch 1 val_loss 0.9 ⏎ epoch 2 new best! val_loss 0.31", [0.9, 0.31]),
        ("val_loss 0.9 ⏎ val_loss improved from 0.9 to 0.31", [0.9, 0.31]),
        ("epoch 9 val_loss 0.31 ⏎ epoch 7 val_loss 0.25", [0.31, 0.25]),
        ("fold 1 val_loss 0.31 ⏎ fold 2 val_loss 0.25", [0.31, 0.25]),
        ("{'val_loss': 0.31, 'swa': {'val_loss': 0.25}}", [0.31, 0.25]),
        ("val_loss 0.9 ⏎ val_loss 0.31 ⏎ == Baseline == ⏎ val_loss 2.3", [0.31, 2.3]),
        ("val_loss 0.9 ⏎ took 2 min, val_loss 0.31", [0.9, 0.31]),
        ("val_loss 0.25 (0.31)", [0.25, 0.31]),
        ("val acc 0.9 | loss 0.2", [0.2]),
        ("best val_loss 0.25", [0.25]),
        ("val_loss 0.9 ⏎ val_loss: None", [0.9, None]),
        ("val_loss 0.9 ⏎ val_loss: [0.9, 0.31]", [0.9, 0.9, 0.31]),
        ("val_loss: 0,31", [None]),
        ("epoch val_loss ⏎ 1 0.31", [None]),
    ],
)
def test_lines_that_disagree_are_each_offered_with_a_pattern(text, offered):
    candidates = find_score(lines(text), "val/loss").candidates
    assert [c.pattern and read_by_pattern(lines(text), c.pattern) for c in candidates] == offered


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [
        ("val_loss 0.5", "val_loss 0.31 ⏎ restored val_loss 0.25", 0.31),
        ("[cosine] val_loss 0.5", "[wsd] val_loss 0.31", 0.31),
        ("val_loss 0.5", "val_loss 0.31 ⏎ stopping: val_loss is inf", math.inf),
        ("val_loss 0.5", "val_loss 0.31 ⏎ val_loss: None", Question),
        ("val_loss 0.5", "warmup val_loss 2.3", Question),
        ("val_loss 0.5 ⏎ kept val_loss 0.5", "val_loss 0.31 ⏎ kept val_loss 0.25", Question),
    ],
)
def test_later_runs_are_read_from_the_same_line(first, later, expected):
    labels = find_score(lines(first), "val/loss", run_values=["cosine"]).labels
    found = find_score(lines(later), "val/loss", labels, ["wsd"])
    assert (found.value if isinstance(found, Score) else type(found)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("epoch 1 score 0.9 ⏎ epoch 2 score 0.31 ⏎ best score 0.2", 0.31),
        ("epoch 1 score 3.4e-06", 3.4e-6),
        ("epoch 1 score 0.9 ⏎ epoch 2 score -0.5", -0.5),
        ("epoch 1 score 0.9 ⏎ epoch 2 score inf", math.inf),
        ("epoch 1 score 0.9 ⏎ epoch 2 score None", None),
        ("nothing", None),
    ],
)
def test_a_pattern_never_lets_an_earlier_value_stand(text, expected):
    assert read_by_pattern(lines(text), r"epoch \d+ score ([\d.]+)") == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("step 60: train loss 1, val loss 0.31 ⏎ iter 100: loss 2, time 3ms", ("step", 60, 100)),
        ("epoch 5 val_loss 0.31 ⏎ epoch 6 loss 2 ⏎ Epoch 8 step 9 train_loss=1", ("epoch", 5, 8)),
        ("step 100: val loss 0.31 ⏎ iter 100: loss 2", None),
        ("epoch 9 val_loss 0.31 ⏎ epoch 10 loss 2", None),
        ("step 8 val_loss 0.31 ⏎ test step 80 loss 2 ⏎ saved at step 100", None),
        ("iter 100: loss 2 ⏎ val_loss 0.31", None),
    ],
)
def test_training_that_goes_on_after_the_score_is_noticed(text, expected):
    assert printed_early(lines(text), "val/loss", 0.31) == expected


def test_tqdm(capsys):
    for value in (bar := tqdm([0.9, 0.25, 0.31], "train", mininterval=0)):
        list(tqdm(range(3), "val loss", leave=False))
        bar.set_postfix(loss=1.5, val_loss=value)
    assert find_score(capsys.readouterr().err, "val/loss").value == 0.31


ORDINARY = [
    "val_loss {v}",
    "epoch {n} val_loss={v}",
    "Epoch [{n}/9], Train Loss: 1.5, Val Loss: {v}, Val Acc: 91.2%",
    "step {n}00: train loss 1.5, val loss {v}",
    "2026-05-03 10:0{n}:11,5 INFO epoch {n} | best 0.1 | val/loss {v} | 3.{n}s",
    "{{'eval_loss': '{v}', 'eval_runtime': '0.0{n}', 'epoch': '{n}'}}",
    "valid | epoch 00{n} | loss {v} | ppl 12",
    "val_loss: Array({v}, dtype=float32)",
    "\rEpoch {n}: 100%|████| 3/3 [00:0{n}<00:00, 19.4it/s, loss=16.0, val_loss={v}]",
    KERAS,
]
DECOYS = [
    *[f"{words} val_loss {{v}}" for words in ("baseline", "best", "ema", "swa", "last epoch's")],
    *[
        f"{words} val loss: {{v}}"
        for words in ("Restored weights,", "resnet50", "avg", "zero-shot")
    ],
    *[f"val_loss={{v}} {words}" for words in ("(best)", "(teacher)", "at epoch 1", "on a subset")],
    *[f"val_loss {words}" for words in ("did not improve from {v}", "(smoothed): {v}", "< {v}")],
    "Best epoch 1: val_loss {v}",
    "Early stopping: val_loss 5 epochs without improvement",
    "loading ck/epoch=2-val_loss={v}.ckpt",
    "saved to runs/val_loss={v}/model",
    "eval loss: 100%|#####| 10/10",
    "wandb: val_loss {v}",
    "Namespace(monitor='val_loss', min_delta={v})",
    "train/val loss: {v}/{v}",
    "fold 2 val_loss {v}",
    "best_val_loss {v}",
    "test_loss {v}",
]


def test_among_decoys_it_gives_the_right_score_or_asks():
    """If it asks, one of its patterns must read the right score from another run as well."""
    for seed in range(600):
        rng = random.Random(seed)
        form, epochs = rng.choice(ORDINARY), rng.randint(1, 4)
        forms = [form.replace("{n}", str(n)) for n in range(1, epochs + 1)]
        last = forms[-1]
        for decoy in (decoys := rng.sample(DECOYS, rng.randint(0, 3))):
            forms.insert(rng.randint(0, len(forms)), decoy)
        runs = []
        for digits in rng.choices([".4f", ".3e", ".15g"], k=2):
            values = [format(rng.uniform(0.01, 9), digits) for _ in forms]
            text = "\n".join(form.format(v=v) for form, v in zip(forms, values, strict=True))
            runs.append(
                (text, [float(v) for f, v in zip(forms, values, strict=True) if f == last][-1])
            )
        (text, score), (other_text, other_score) = runs
        if isinstance(found := find_score(text, "val/loss"), Score):
            assert found.value == score, text
            assert find_score(other_text, "val/loss", found.labels).value == other_score, text
        else:
            assert decoys, text
            patterns = [c.pattern for c in found.candidates if c.pattern and c.value == score]
            assert patterns, text
            assert read_by_pattern(other_text, patterns[0]) == other_score, text


def test_wandbs_footer_does_not_round_a_small_score_to_zero():
    assert find_score("val_loss: 3.4e-06\nwandb: val_loss 0.0", "val/loss").value == 3.4e-6
