"""A score in what a script printed: `val/loss=0.31`, `val_loss: 0.31` or `val loss 0.31`."""

import re
from pathlib import Path

from runner.importers.column_names import SPLITS, split_words

_TAIL_BYTES = 2**24
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NUMBER = r"[-+]?(?>nan|inf|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)"
_VALUE = (
    r"""['"]?(?:[ \t]*[:=│|][ \t]*|[ \t]+)(?:['"]|tensor\(|np\.float\d\d\()?"""
    rf"(?:{_NUMBER} ?-+> ?)?({_NUMBER})(?!\w|[,/]\d|\.\w)( ?%)?"
)
# After one of these, a line speaks of another number: the best so far, or another model's.
_ASIDE = re.compile(r"\b(best|lowest|highest|previous|prev|initial|ema|improv\w*)\b", re.IGNORECASE)


def tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return _COLOUR.sub("", file.read().decode(errors="replace"))


def last_printed(text: str, metric: str) -> float | None:
    def spellings(word: str) -> str:
        alike = [other for other, split in SPLITS.items() if split == SPLITS.get(word)]
        alike = ["acc", "accuracy"] if word in ("acc", "accuracy") else alike
        return f"(?:{'|'.join(map(re.escape, alike or [word]))})"

    words = list(map(spellings, split_words(metric)))
    name = r"[ /_.|\]:-]{1,3}".join(words) + "|" + "[/_]".join([*words[1:], *words[:1]])
    before = "".join(rf"(?<!\b{word}[ -])" for word in ("min", "max", *SPLITS))
    pattern = re.compile(
        rf"(?<![\w/]){before}(?:(?:final|last|avg|mean)_)?(?:{name})(?:_epoch)?{_VALUE}",
        re.IGNORECASE,
    )
    for line in reversed(text.splitlines()):
        if found := pattern.findall(_ASIDE.split(line, maxsplit=1)[0]):
            number, percent = found[-1]
            return float(f"{float(number) / 100:.15g}") if percent else float(number)
    return None
