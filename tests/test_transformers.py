"""`task=transformers`, against transformers' own Trainer."""

import re
from pathlib import Path

import pytest
import torch
from pytest import approx

from runner import data
from runner.base.seeding import reseed

from cooking import library_dict, transformer

OURS = ("task=transformers", "model._target_=cooking.transformer")


def trainers_losses(model, rows, collate, lr, blocks):
    """Twenty updates with a decay of 0.8 a layer, on the rows in their order."""
    import transformers

    groups = []
    for name, parameter in model.named_parameters():
        block = re.search(r"\.(?:layer|h)\.(\d+)\.", name)
        below = (
            blocks - int(block[1])
            if block
            else (blocks + 1) * bool(re.search("embed|wte|wpe", name))
        )
        decay = 0.1 * (parameter.ndim > 1)
        groups.append({"params": [parameter], "lr": lr * 0.8**below, "weight_decay": decay})
    optimizer = torch.optim.AdamW(groups)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, 20)

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    sizes = {"per_device_train_batch_size": 4}
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    args = transformers.TrainingArguments("out", max_steps=20, logging_steps=1, **sizes, **quiet)
    trainer = InOrder(model, args, collate, rows, optimizers=(optimizer, scheduler))
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history[:20]]


RECIPE = (
    "param_groups=layer_decay",
    "param_groups.layer_decay.factor=0.8",
    "trainer.shuffle=false",
)
RECIPE += (
    "scheduler=linear",
    "scheduler.warmup=2",
    "trainer.max_steps=20",
    "trainer.clip_grad_norm=1",
)
RECIPE += ("optimizer.weight_decay=0.1",)


@pytest.mark.parametrize("causal", [False, True])
def test_a_dataset_dict_gives_the_trainers_losses(train, causal):
    words = (
        "data._target_=cooking.library_dict",
        f"data.causal={causal}",
        f"model.causal={causal}",
    )
    more = ("optimizer.lr=0.01", "trainer.batch_size=2", "trainer.gradient_accumulation_steps=2")
    run = train(*OURS, *RECIPE, *words, *more, "metrics=[perplexity]")
    rows = library_dict(causal)["train"]
    if causal:
        # Trainer would count each first label, which is never predicted.
        rows = rows.map(lambda row: {"labels": [-100, *row["labels"][1:]]})
    reseed("weights", 0)
    expected = trainers_losses(transformer(causal), rows, None, 0.01, blocks=2)
    assert run.column("train/cur_loss") == approx(expected, abs=1e-5)
    found = run.summary["metrics"]
    assert found["val/perplexity"] == approx(torch.tensor(found["val/loss"]).exp().item(), rel=1e-5)
    assert ("test/loss" in found, "labels are -1" in run.err) == (False, True)


def test_the_librarys_shuffled_stream_resumes_bit_for_bit(train, interrupt):
    words = (*OURS, "model.causal=true", "data._target_=cooking.library_stream")
    words += ("trainer.max_steps=336tok",)
    whole = train(*words)
    for step in (3, 10, 12):
        interrupt(step)
        train(*words, folder="broken", status=130)
    assert train(*words, folder="broken").record == whole.record
    assert (whole.summary["steps"], "val/acc" in whole.summary["metrics"]) == (14, True)


def test_a_causal_model_inside_a_users_module_is_scored_alike(train):
    words = ("task=transformers", "data._target_=cooking.library_dict", "data.causal=true")
    bare = train(*words, OURS[1], "model.causal=true", "trainer.max_steps=2")
    assert train(*words, "model._target_=cooking.Wrapped", "trainer.max_steps=2").rows == bare.rows


def test_labelled_texts_drop_unlabelled_rows_and_put_the_rare_word_last(monkeypatch):
    import datasets

    def labels(own):
        rows = datasets.Dataset.from_dict({"text": ["a"] * len(own), "label": own})
        datasets.DatasetDict(train=rows, test=rows).save_to_disk(folder := f"d{own[0]}{len(own)}")
        return data.dataset_dict(folder, "")["test"].labels.tolist()

    monkeypatch.setattr("runner.data.builtin.dataset_dict.pretrained", lambda *_: None)
    assert labels([-1, 0, 2, 1]) == [0, 2, 1]
    assert labels([-1, 1]) == [0, 1]
    assert labels(["ok", "fraud", "ok"]) == [0, 1, 0]
    with pytest.raises(ValueError, match="255"):
        labels([0, 1, 2, 255])


@pytest.mark.parametrize("model", ["transformer", "Wrapped"])
def test_from_pretrained_loads_the_weights_that_were_evaluated(train, model):
    import transformers

    words = ("task=transformers", "data._target_=cooking.library_dict", "data.causal=true")
    words += (f"model._target_=cooking.{model}", "trainer.max_steps=3", "trainer.ema=0.5")
    run = train(*words, *(["model.causal=true"] if model == "transformer" else []))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(run.folder / "pretrained")
    pairs = zip(loaded.state_dict().values(), run.weights.values(), strict=True)
    assert all(theirs.equal(ours) for theirs, ours in pairs)


def test_pairs_are_refused_with_the_cause(train):
    assert "needs batches that are dicts" in train("task=transformers", status=2).err


@pytest.mark.slow
def test_the_fine_tuning_preset_follows_the_trainer(cli):
    import datasets
    import transformers

    moods = {"bad": ["dull", "awful", "far too long"], "good": ["fine", "great", "a real joy"]}
    rows = [
        {"text": f"The film was {word}." + " Truly." * (n % 4), "label": mood}
        for n in range(14)
        for mood, words in moods.items()
        for word in words
    ]
    whole = datasets.Dataset.from_list(rows)
    splits = {"train": whole.select(range(80)), "validation": whole.select(range(80, 84))}
    datasets.DatasetDict(splits).save_to_disk("reviews")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    transformers.AutoModel.from_pretrained(name, **still).save_pretrained("still")
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained("still")

    words = ("data.path=reviews", "model.name=still", "trainer.batch_size=4", "trainer.device=cpu")
    words += ("logger=none", "hydra.run.dir=run", *RECIPE[1:])
    run = cli("+experiment=finetune", *words, folder=Path("run"))
    assert run.status == 0, run.err
    reseed("weights", 0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained("still")
    tokenizer = transformers.AutoTokenizer.from_pretrained("still")
    items = [{**tokenizer(row["text"]), "labels": int(row["label"] == "good")} for row in rows[:80]]
    collate = transformers.DataCollatorWithPadding(tokenizer)
    expected = trainers_losses(model, items, collate, 1e-4, blocks=6)
    assert run.column("train/cur_loss") == approx(expected, abs=1e-5)
    assert run.summary["metrics"]["val/f1"] == 1
    classify = transformers.pipeline("text-classification", "run/pretrained")
    found = classify([row["text"] for row in rows[80:]])
    assert [each["label"] for each in found] == [row["label"] for row in rows[80:]]

    with pytest.raises(ValueError, match="Did you mean label"):
        data.dataset_dict("reviews", "still", target="lable")
