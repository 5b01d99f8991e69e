"""Data targets whose examples repeat or change, in each form that users return them."""

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset


class Arrays(Dataset):
    """Read item by item, as most users' datasets are."""

    def __init__(self, inputs, labels, noise=0.0):
        self.inputs, self.labels, self.noise = inputs, labels, noise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        x = self.inputs[row]
        return x + self.noise * torch.randn(x.shape) if self.noise else x, self.labels[row]


class Stream(IterableDataset):
    def __init__(self, inputs, labels):
        self.inputs, self.labels = inputs, labels

    def __iter__(self):
        return zip(self.inputs, self.labels, strict=True)


def in_form(form, inputs, labels):
    import datasets

    return {
        "tensors": lambda: TensorDataset(inputs, labels),
        "list": lambda: list(zip(inputs, labels.tolist(), strict=True)),
        "class": lambda: Arrays(inputs, labels),
        "subset": lambda: Subset(Arrays(inputs, labels), range(len(labels))),
        "concat": lambda: ConcatDataset(map(Arrays, inputs.chunk(3), labels.chunk(3))),
        "hugging face": lambda: datasets.Dataset.from_dict({"x": inputs, "label": labels}),
        "stream": lambda: Stream(inputs, labels),
    }[form]()


def from_file():
    arrays = np.load("a.npz")
    return {"train": Arrays(torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"]))}
