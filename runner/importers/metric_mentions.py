"""The places where a script's output names a metric, and what each line says about its number."""

import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import NamedTuple

from runner.importers.column_names import SPLITS, split_words


def _regex(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


_NUMBER = r"[-+]?(?>nan|inf(?:inity)?|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?)"
_WRAPPER = r"""(?:['"\[]|[\w.]*(?:tensor|array|float\d*)\(){0,3}"""
_VALUE = _regex(rf"{_WRAPPER}(?P<number>{_NUMBER})(?!\w|[,/:]\d|\.\w)(?P<percent> ?%)?")
# What may stand between the name and its value.
_SEPARATOR = _regex(
    r"""['"]?(?: ?\([^()]*\)|\[[^][]*\]| (?:at|after|for|on|in) [^:=|,]{1,40}(?=[:=]))?"""
    r"(?:\s*[:=│|]\s*|\s+(?:(?:is|was|of|reached|-+>?):?\s+)?)"
    rf"(?:{_NUMBER} ?(?:-+>|→) ?)?"
)
_IMPROVED_TO = _regex(r" (?:has )?(?:improved|decreased|increased)\b.{0,60}?(?:\bto|->|score:) *")
# As in `0.31 (0.45)`, a batch's value and the average.
_SECOND_VALUE = _regex(r"[,;]? *[(\[/]? *(?=[-+]?\d*\.\d+(?:e[-+]?\d+)?(?: *[])%|,]| *$|\s))")

# What differs between the lines of one form: numbers with their units, and dates.
VARIABLE = (
    r"(?<![a-z\d])[-+]?\d(?:[\d.,:/-]*\d)?(?:e[-+]?\d+)?(?:[a-zµ]+(?:/[a-z]+)?)?"
    r"|\b(?:nan|inf|mon|tue|wed|thu|fri|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\b"
)
_TQDM_TIMES = r"\[\d[\d:]*:\d\d[<,]"
_BAR = _regex(rf"%\|[^|]*\||{_TQDM_TIMES}[^,]*, *[\d.?]*[a-z/]+|[━─╸╺]{{5,}}|\[[=>.]{{5,}}\]")
_COUNTER = _regex(
    r"""\b(?:global_)?(epoch|ep|step|iter|iteration)['"]?[\s:=#\[]*(\d+\.?\d*)|^\W?\s*(\d+)/\d"""
)
# Lines with different numbers after these are about different things.
_SUBJECT = _regex(
    r"\b(?:fold|seed|rank|run|trial|split|task|dataset|class|loader|model)[\s:=#_]*\d+"
)
_SPLIT = _regex(rf"\b(?:{'|'.join(SPLITS)})\b(?!/)")
# Another quantity and its number, once numbers are masked.
_FIELD = _regex(rf"""(?:{_SPLIT.pattern} )?[\w@/]+['"]?[\s:=]*{_WRAPPER}#""")

_BEST = {"best", "lowest", "highest"}
_OTHER_MODEL = {"baseline", "teacher", "ema", "initial", "untrained", "sanity"}
# These mean another number only right before the name: not in `took 2 min, val_loss 0.3`.
_QUALIFIER = _regex(r"(?<!\d )\b(min(imum)?|max(imum)?|target|reference|prev(ious)?)[ -]$")
# After a value, these only remark on it.
_REMARKS = _BEST | {"new", "so", "far", "saved", "saving", "model", "checkpoint", "improved"}
_PROGRESS_OR_COUNT = _regex(r"\d+%\||\d+it \[|\d+ (epoch|step|iteration|check|time)s\b(?!\W*\d)")
_IN_A_FILE_NAME = _regex(r"[^\s,;]*(?:\.[a-z]\w|\d/(?!\d))")
_ABOUT_STOPPING = _regex(r"improv|not in top|did not (?:de|in)crease")
# Of a long line, only so many characters on each side of the name are read, at so many places.
_CONTEXT, _MOST_IN_A_LINE = 400, 20


class Mention(NamedTuple):
    line: str
    # Where its line and its value begin in the output.
    line_start: int
    value_start: int
    # None if it cannot be read.
    value: Decimal | None
    # The line with its numbers masked, cut in two at the value; its heading; its subjects.
    form: tuple[str, ...]
    # The metric's name and the words before it, but for the names of other numbers.
    label: tuple[str, ...]
    # The same for the whole line, with subjects such as `fold 2`.
    words: frozenset[str]
    # Such as {"epoch": 3}.
    counters: dict[str, float]
    in_progress_bar: bool
    # `score`; `unsure`, if it may be the training loss; `best`, if marked so after the value;
    # `improved`, if it announces a new best; `other`, if the words before it say so; `no score`.
    kind: str


def plain_lines(output: str) -> str:
    """Without colours, with a line for each redraw of a bar, and with wrapped values rejoined."""
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", output).replace("−", "-")
    text = re.sub(r"\r\n|[\r\x08]+", "\n", text)
    text = re.sub(rf"({_TQDM_TIMES}(?:[^][\n]|\[[^][\n]*\])*\]) *(?=\S)", "\\1\n", text)
    return re.sub(rf"(?im): *\n(?: {{8,}}(?={_NUMBER})| *(?={_NUMBER} *$))", ": ", text)


def read_value(text: str) -> Decimal | None:
    """The number at the start of the text, with the digits that were printed."""
    if not (match := _VALUE.match(text)):
        return None
    return Decimal(match["number"]).scaleb(-2) if match["percent"] else Decimal(match["number"])


def counters_in(line: str) -> dict[str, float]:
    """Such as {"epoch": 3}. The counter of a line that begins like `3/10` has no name."""
    return {word.lower(): float(n or m) for word, n, m in _COUNTER.findall(line)}


def variable_parts(run_values: Collection[str]) -> re.Pattern[str]:
    """What may differ between runs, which includes the values of their keys, such as `cosine`."""
    own = [rf"\b{re.escape(value)}\b" for value in run_values if value[:1].isalpha()]
    return _regex("|".join([*own, VARIABLE]))


def find_mentions(text: str, metric: str, variable: re.Pattern[str]) -> Iterator[Mention]:
    """`text` is from `plain_lines`."""
    first, *rest = split_words(metric) or [metric]
    name = _name_pattern([first, *rest])
    # `valid | epoch 3 | loss 0.31` names the split apart from the rest.
    short_name = _name_pattern(rest) if first in SPLITS and rest else name
    for start, line, heading in _lines_with(_regex(_spellings([first, *rest][-1])), text):
        matches = list(name.finditer(line))
        for match in matches[-_MOST_IN_A_LINE:]:
            yield from _mentions(match, start, heading, variable, None)
        for match in [] if matches else list(short_name.finditer(line))[-_MOST_IN_A_LINE:]:
            *_, split = None, *_SPLIT.finditer(line, 0, match.start())
            if split and SPLITS[split[0].lower()] == SPLITS[first]:
                since_split = line[split.end() : match.start()]
                yield from _mentions(match, start, heading, variable, since_split)


def _lines_with(word: re.Pattern[str], text: str) -> list[tuple[int, str, str]]:
    """Each with its start, and its heading if that is like `Best model:`."""
    found: dict[int | str, tuple[int, str, str]] = {}
    start, above = 0, ""
    for line in text.split("\n"):
        if word.search(line):
            words = set(re.findall("[a-z]+", above.lower()))
            announces = words & {"new", "saved", "saving"}
            heading = set() if announces else words & (_BEST | _OTHER_MODEL)
            # Of the many redraws of a bar, the last is enough.
            key = re.sub(r"[\d\W]+", "", line) if "%|" in line else start
            found[key], above = (start, line, " ".join(sorted(heading))), ""
        elif re.search(r"\w", line):
            above = "" if re.search(r"\d\.\d", line) else line
        start += len(line) + 1
    return sorted(found.values())


def _spellings(word: str) -> str:
    alike = [other for other, split in SPLITS.items() if split == SPLITS.get(word)]
    if word in ("acc", "accuracy"):
        alike = ["acc", "accuracy"]
    return f"(?:{'|'.join(map(re.escape, alike or [word]))})"


def _name_pattern(words: list[str]) -> re.Pattern[str]:
    first, *rest = map(_spellings, words)
    name = first
    for word, pattern in zip(words[1:], rest, strict=True):
        name += ("[@_/-]?" if word.isdigit() else r"[ /_.|\]:-]{0,3}") + pattern
    if words[0] in SPLITS and rest:
        name += rf"|{'[/_]'.join(rest)}(?:[/_]{first}| \({first}\))"
    affix = "(?:final|last|avg|mean|epoch)"
    return _regex(rf"(?<!\w)(?:{affix}_)?(?:{name})(?:_{affix})?(?!\w)")


def _mentions(
    name: re.Match[str],
    line_start: int,
    heading: str,
    variable: re.Pattern[str],
    since_split: str | None,
) -> Iterator[Mention]:
    """One, or two if a second number follows the first."""
    line = name.string
    before = line[max(0, name.start() - _CONTEXT) : name.start()]
    after = line[name.end() : name.end() + _CONTEXT]
    separator = _IMPROVED_TO.match(after) or _SEPARATOR.match(after)
    between = separator[0] if separator else ""
    match = _VALUE.match(after, len(between)) if separator else None
    tail = after[match.end() :] if match else after
    if match and "(" in match[0]:
        tail = tail.partition(")")[2]

    def masked(text: str) -> str:
        return " ".join(variable.sub("#", _BAR.sub(" ", text)).split())

    def loose_words(text: str) -> list[str]:
        return re.findall(r"[^\W_]+", _FIELD.sub(" ", masked(text)).lower())

    label = (*loose_words(before), *split_words(name[0]), *loose_words(between))
    subjects = [subject.lower() for subject in _SUBJECT.findall(before + tail)]
    counters = counters_in(f"{before}|{tail}")
    in_bar = bool(_BAR.search(before))
    kind = _kind(before, between, after, tail if match else None)
    if since_split is not None and kind == "score":
        leads = re.match(r"(?i)\s*([^\w\s]|(on|set|results?|metrics|epoch|step)\b)", since_split)
        kind = "other" if in_bar else "score" if leads else "unsure"
    starts = [len(between)]
    if match and (second := _SECOND_VALUE.match(after, match.end())):
        starts.append(second.end())
    for start in starts:
        halves = masked(before + name[0] + after[:start]), masked(after[start:])
        yield Mention(
            line,
            line_start,
            value_start=line_start + name.end() + start,
            value=read_value(after[start:]) if match else None,
            form=(*halves, heading, *subjects),
            label=label,
            words=frozenset([*label, *subjects, *set(loose_words(tail)) - _REMARKS]),
            counters=counters,
            in_progress_bar=in_bar,
            kind=kind,
        )


def _kind(before: str, between: str, after: str, tail: str | None) -> str:
    """`tail` follows the value, and is None if there is no value to read."""
    if before.startswith("wandb:") or _PROGRESS_OR_COUNT.match(after, len(between)):
        return "no score"
    if re.search(r"\d[-_]$", before) or (tail is None and _IN_A_FILE_NAME.match(after)):
        return "no score"
    # In `best 0.9 | val_loss 0.3`, the word belongs to the other number.
    lead = re.split(r"(?<![a-z])\d", _COUNTER.sub(" ", before).lower())[-1]
    if not re.search(r"\d", between):
        lead += between.lower()
    words = set(re.findall("[a-z]+", lead))
    if _IMPROVED_TO.match(between):
        return "improved"
    if words & (_BEST | _OTHER_MODEL) or _QUALIFIER.search(before):
        return "other"
    if tail is None and _ABOUT_STOPPING.search(lead + after):
        return "other"
    remark = re.match(r"[\s(\[*<,-]*([a-z ]+)[\s)\]*!.]*$", _COUNTER.sub("", tail or "").lower())
    words = set(remark[1].split() if remark else ())
    return "other" if words & _OTHER_MODEL else "best" if words & _BEST else "score"
