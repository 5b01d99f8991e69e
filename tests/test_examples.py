import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from pytest import approx

from runner.base.seeding import reseed
from runner.optim import ReferenceAdamW

from support import PROJECT, launch


def run_example(script, *more, kind="run", **replaced):
    """The command in the example's docstring, from the example's folder."""
    path, folder = PROJECT / "examples" / script, Path("out").absolute()
    (line,) = (x for x in path.read_text().splitlines() if x.startswith("python -m runner"))
    for old, new in replaced.items():
        line = line.replace(old, shlex.quote(new))
    words = [*shlex.split(line)[3:], *more, "logger=none", f"hydra.{kind}.dir={folder}"]
    result = launch(*words, cwd=path.parent, folder=folder, python=["-B"])
    assert result.status == 0, result.err
    return result


def command_in_the_docs(script):
    lines = (PROJECT / "docs/own-trainer.md").read_text().splitlines()
    (line,) = (line for line in lines if f" {script}.py " in line and "slurm" not in line)
    return [sys.executable if word == "python" else word for word in shlex.split(line)[3:]]


@pytest.mark.slow
def test_own_data_model_and_schedule_end_in_a_verdict():
    entries = run_example("own_parts/spirals.py", kind="sweep").entries
    assert entries.keys() == {"sawtooth", "cosine"}
    assert all(entry["n"] == 3 and entry["mean"] < 0.2 for entry in entries.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "untrained"), [("plain", 0.25), ("with_lightning", 0.25), ("with_transformers", 3.4)]
)
def test_each_script_is_studied_by_its_command_in_the_docs(script, untrained):
    first, *words = command_in_the_docs(script)
    short = ("study.max_runs=2", "study.lr_range=[0.005,0.01]", f"hydra.sweep.dir={Path.cwd()}/s")
    result = launch(first, *short, *words, cwd=PROJECT / "examples/own_script")
    assert result.status == 0, result.err
    scores = {point["score"] for point in json.loads(Path("s/study.json").read_text())["points"]}
    assert len(scores) == 2
    assert max(scores) < untrained / 2


def test_a_script_like_nanogpts_is_studied_unchanged_by_its_command_in_the_docs(cli):
    shutil.copy(PROJECT / "examples/own_script/nanogpt_style.py", ".")
    first, *words = command_in_the_docs("nanogpt_style")
    keys = ("study.max_runs=6", "lr=0.03", "study.report=false", "hydra.sweep.dir=s")
    result = cli(first, *keys, *words)
    assert result.status == 0, result.err
    # An untrained model scores ln 16 = 2.77.
    assert min(p["score"] for p in json.loads(Path("s/study.json").read_text())["points"]) < 2
    flags = re.search(r"--learning_rate=(\S+) --min_lr=(\S+) \S+ (\S+ \S+)\n", result.out)
    assert float(flags[2]) == approx(float(flags[1]) / 10)
    assert flags[3] == "--max_iters=400 --warmup_iters=8"


@pytest.mark.slow
def test_denoising_beats_the_noise_and_keeps_the_norms():
    run = run_example("denoising/denoise.py")
    assert run.summary["metrics"]["val/loss"] < 0.5**2 / 4
    assert "val/worst_error" in run.summary["metrics"]
    assert not any("acc" in name for name in run.rows[-1])
    norms = run.column("embedding_norm")
    assert norms == approx([norms[0]] * len(norms), rel=1e-4)
    assert (run.folder / "curves.png").exists()


@pytest.mark.slow
def test_bert_gives_the_losses_of_a_bare_transformers_loop():
    import transformers

    moods = {"bad": ["dull", "awful", "far too long"], "good": ["fine", "great", "a real joy"]}
    texts, labels = [], []
    for label, (mood, words) in enumerate(moods.items()):
        Path("reviews", mood).mkdir(parents=True)
        for number, word in enumerate(words * 2):
            texts.append(f"The film was {word}." + " Truly." * number)
            labels.append(label)
            Path("reviews", mood, f"{number}.txt").write_text(texts[-1])
    still = {"dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0}
    run = run_example(
        "bert/bert.py",
        *(f"model.{key}=0.0" for key in still),
        *("trainer.shuffle=false", "trainer.val_fraction=0", "trainer.batch_size=4"),
        *("trainer.max_epochs=2", "trainer.device=cpu", "optimizer.weight_decay=50"),
        FOLDER=str(Path("reviews").absolute()),
    )

    name = "distilbert/distilbert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reseed("weights", 0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **still).train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 50},
        {"params": [p for p in model.parameters() if p.ndim == 1]},
    ]
    optimizer = ReferenceAdamW(groups, lr=5e-5)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 1, 6)
    losses = []
    for start in [0, 4, 8] * 2:
        batch = tokenizer(texts[start : start + 4], padding=True, return_tensors="pt")
        loss = model(**batch, labels=torch.tensor(labels[start : start + 4])).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    assert run.column("train/cur_loss") == approx(losses, abs=1e-4)
