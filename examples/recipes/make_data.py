"""Write the data that docs/recipes.md uses: signals.csv, and verses/ from a kjv.txt beside it."""

import csv
import random
from pathlib import Path

import datasets
from mnist1d.data import get_dataset_args, make_dataset

# One signal in ten is a three.
signals = make_dataset(get_dataset_args())
with Path("signals.csv").open("w", newline="") as file:
    table = csv.writer(file)
    table.writerow([*(f"x{n}" for n in range(40)), "three"])
    for x, y in zip(signals["x"], signals["y"], strict=True):
        table.writerow([*x.round(4), "yes" if y == 3 else "no"])

# Which testament is a verse from? Each line begins with its place, such as Mat1:1.
lines = Path("kjv.txt").read_text().splitlines()
first_new = next(n for n, line in enumerate(lines) if line.startswith("Mat1:1 "))
verses = [
    {"text": line.partition(" ")[2], "label": "old" if n < first_new else "new"}
    for n, line in enumerate(lines)
]
random.Random(0).shuffle(verses)
splits = {"train": verses[:2000], "validation": verses[2000:2500], "test": verses[2500:3000]}
parts = {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
datasets.DatasetDict(parts).save_to_disk("verses")
