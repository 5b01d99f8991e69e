"""The BERT recipe, on a folder of labelled texts (good/1.txt, bad/1.txt). From this folder:

python -m pip install transformers
python -m runner +experiment=bert data.path=FOLDER
"""

from functools import partial
from pathlib import Path
from typing import Any

from charset_normalizer import from_path
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from runner import BatchResult


def classes(path: str) -> list[Path]:
    return sorted(p for p in Path(path).expanduser().glob("[!.]*") if p.is_dir())


def texts(path: str, name: str, max_length: int) -> dict[str, Any]:
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    encode = partial(tokenizer, truncation=True, max_length=max_length)
    items = [
        {**encode(str(from_path(file).best())), "labels": label}
        for label, folder in enumerate(classes(path))
        for file in sorted(folder.glob("[!.]*.txt"))
    ]
    # Each batch is padded to its own longest text.
    return {"train": items, "collate_fn": partial(tokenizer.pad, return_tensors="pt")}


def classifier(path: str, name: str, **config: Any) -> nn.Module:
    model: nn.Module = AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=len(classes(path)), **config
    )
    return model


def task(model: nn.Module, batch: dict[str, Tensor]) -> BatchResult:
    output, labels = model(**batch), batch["labels"]
    correct = (output.logits.argmax(dim=1) == labels).sum()
    # transformers gives the mean loss; the runner wants the sum.
    return BatchResult(output.loss * len(labels), len(labels), {"acc": correct})
