"""Users' parts for the recipes: uneven classes, several labels, streams and a small transformer."""

import os
import random
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

from runner import BatchResult


def sample(kind, size, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, 5, generator=generator, dtype=torch.float64)
    noisy = x + torch.randn(size, 5, generator=generator)
    if kind == "numbers":
        return x, noisy[:, :2]
    if kind == "labels":
        return x, (noisy[:, :3] > 0.5).long()
    edges = {"binary": [1.2], "many": [-1.5, -1, 0, 0.5, 1, 2]}[kind]
    return x, torch.bucketize(noisy[:, 0].contiguous(), torch.tensor(edges).double())


def uneven(kind="binary", size=60, weights=None):
    sizes = {"train": size, "val": 83, "test": 71}
    splits = {k: TensorDataset(*sample(kind, n, i)) for i, (k, n) in enumerate(sizes.items())}
    return splits | {"weights": weights}


def probabilities(model, batch):
    chance = model(batch[0])[:, 0].sigmoid()
    loss = nn.functional.binary_cross_entropy(chance, batch[1].to(chance.dtype), reduction="sum")
    return BatchResult(loss, len(chance), predictions=chance, targets=batch[1])


def no_predictions(model, batch):
    return BatchResult(model(batch[0]).square().sum(), len(batch[0]))


def notes_batches(model, batch):
    if model.training:
        with Path("seen").open("a") as file:
            print(*batch[1].tolist(), file=file)
    return no_predictions(model, batch)


def numbered(size=10, weights=None):
    return {"train": TensorDataset(torch.ones(size, 5), torch.arange(size)), "weights": weights}


class Keeps:
    """The weights after each update, in kept.pt."""

    def __init__(self):
        self.kept = []

    def on_after_optimize(self, ctx, returned):
        self.kept.append({name: value.clone() for name, value in ctx.model.state_dict().items()})
        torch.save(self.kept, "kept.pt")


class Plain(IterableDataset):
    """Has no state. It shuffles through a buffer, and adds noise, with the global generators."""

    classes = (0, 1)

    def __init__(self, size):
        self.x, self.y = sample("binary", size, 0)

    def __iter__(self):
        buffer = []
        for index in self.indices():
            buffer.append(index)
            if len(buffer) > self.held:
                yield self.item(buffer.pop(random.randrange(len(buffer))))
        yield from map(self.item, buffer)

    held = 5

    def indices(self):
        return range(len(self.y))

    def item(self, index):
        with Path("reads").open("a") as file:
            file.write(".")
        return self.x[index] + torch.randn(5) / 10, self.y[index]


class Lossy(Plain):
    """Its state leaves out its buffer, as that of the datasets library does."""

    place = 0

    def indices(self):
        while self.place < len(self.y):
            self.place += 1
            yield self.place - 1

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Stateful(Lossy):
    held = 0


def stream(kind="Plain", size=30, val=True):
    held = uneven() if val else {}
    return held | {"train": globals()[kind](size)}


def library_stream():
    import datasets

    ids = torch.randint(7, (40, 6), generator=torch.Generator().manual_seed(0)).tolist()
    rows = datasets.Dataset.from_dict({"input_ids": ids, "labels": ids, "source": ["a"] * 40})
    train = rows.to_iterable_dataset(num_shards=2).shuffle(seed=0, buffer_size=9)
    return datasets.IterableDatasetDict(train=train, validation=rows.to_iterable_dataset().take(6))


def library_dict(causal=False):
    import datasets

    ids = torch.randint(1, 7, (84, 6), generator=torch.Generator().manual_seed(0))
    columns = {"input_ids": ids.tolist(), "idx": list(range(84)), "text": ["a"] * 84}
    if causal:
        columns["labels"] = ids.where(torch.arange(6) <= ids[:, :1], -100).tolist()
    else:
        columns["label"] = (ids[:, 0] % 3).tolist()
    rows = datasets.Dataset.from_dict(columns)
    hidden = datasets.Dataset.from_dict({"input_ids": ids.tolist(), "label": [-1] * 84})
    splits = {"train": rows.select(range(80)), "validation": rows.select(range(80, 84))}
    return datasets.DatasetDict(splits | {"test": hidden, "unsupervised": hidden})


def transformer(causal=False):
    import transformers

    if causal:
        sizes = {"n_positions": 6, "n_embd": 8, "n_layer": 2, "n_head": 2}
        still = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id"), 0)
        config = transformers.GPT2Config(vocab_size=7, eos_token_id=0, **sizes, **still)
        return transformers.GPT2LMHeadModel(config)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(
        vocab_size=7, intermediate_size=8, num_labels=3, **sizes, **still
    )
    return transformers.BertForSequenceClassification(config)


class Says:
    def __init__(self, values):
        self.values = values

    def on_after_optimize(self, ctx, returned):
        ctx.log("own/error", self.values[ctx.step - 1])


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = transformer(causal=True)

    def forward(self, input_ids, labels):
        return self.inner(input_ids=input_ids, labels=labels)


class Refills(Stateful):
    """Yields one buffer again and again."""

    def __iter__(self):
        buffer = torch.empty(5, dtype=torch.float64)
        for x, y in super().__iter__():
            yield buffer.copy_(x), y


class Dies:
    def on_before_optimize(self, ctx):
        if str(ctx.step) == os.environ.get("DIE_AT"):
            os.kill(os.getpid(), 9)
