"""Reading a run's score from what its script printed.

Many lines may name the metric: the best so far, a baseline's, a checkpoint's file name. They are
grouped by their form, which is the line with its numbers masked. If the forms that may hold the
score agree, that is the score. Otherwise the user is asked, and answers with a pattern.
"""

import re
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import NamedTuple

from runner.importers.metric_mentions import (
    Mention,
    counters_in,
    find_mentions,
    plain_lines,
    read_value,
    variable_parts,
)
from runner.importers.run_log import FULL_LENGTH
from runner.tabular.parse_numbers import NumberFormat

_MOST_CANDIDATES = 6
# The names of each counter of training's progress, the coarser first.
_PROGRESS = {"epoch": ("epoch", "ep"), "step": ("step", "iter", "iteration")}
_TRAINING_LINE = re.compile(r"(?im)^(?!.*(?<![a-z])(?:val|eval|dev|test)).*loss.*")


class Score(NamedTuple):
    value: float
    line: str
    # What to pass to `find_score` for later runs, so that they are read from the same lines.
    labels: list[str]


class Candidate(NamedTuple):
    line: str
    # Both are None if the line has no number that can be read.
    value: float | None
    pattern: str | None


class Question(NamedTuple):
    candidates: list[Candidate]


def find_score(
    output: str, metric: str, labels: Collection[str] = (), run_values: Collection[str] = ()
) -> Score | Question | None:
    """None if no line names the metric. `run_values` are those of the run's own keys."""
    text, variable = plain_lines(output), variable_parts(run_values)
    if not (mentions := list(find_mentions(text, metric, variable))):
        return None
    candidates = found = _candidates(mentions)
    if labels and found:
        if (last := found[-1]).value is not None and not last.value.is_finite():
            return Score(float(last.value), last.line.strip(), list(labels))
        candidates = _keep_to(labels, found)
    values = [each.value for each in candidates]
    if any(each.kind != "unsure" for each in candidates) and _agree(values):
        best = min(reversed(candidates), key=lambda each: _rounding(each.value))
        own = sorted({" ".join(each.label) for each in candidates})
        return Score(float(best.value or 0), best.line.strip(), own)
    shown = candidates or found or list({each.form: each for each in mentions}.values())
    return Question([_offer(each, text, variable) for each in shown[-_MOST_CANDIDATES:]])


def read_by_pattern(output: str, pattern: str) -> float | None:
    """The group of the pattern's last match. None if there is none, or if it is no number."""
    text, regex = plain_lines(output), re.compile(pattern, re.MULTILINE)
    *_, last = None, *regex.finditer(text)
    if not last or not last[1]:
        return None
    # `([\d.]+)` would cut 3.4e-06 short.
    exponent = re.compile(r"[eE][-+]?\d+").match(text, last.end(1))
    word = last[1].strip() + (exponent[0] if exponent else "")
    # It would also pass over a later line with `nan` in the score's place.
    before = text[text.rfind("\n", 0, last.start(1)) + 1 : last.start(1)]
    if re.search("[A-Za-z]", before):
        alike = re.compile(rf"(?m)^({_generalize(before, variable_parts(()))})([^\s,;%]+)(.*)")
        for later in alike.finditer(text, last.end()):
            if regex.search(later[1] + last[1] + later[3]):
                word = later[2]
    value = read_value(word)
    return NumberFormat().parse(word.rstrip(",;")) if value is None else float(value)


def printed_early(output: str, metric: str, score: float) -> tuple[str, float, float] | None:
    """If training went on after the score's line: the unit, its count then, and the last."""
    text = plain_lines(output)
    mentions = find_mentions(text, metric, variable_parts(()))
    *_, mention = None, *(m for m in mentions if m.value is not None and float(m.value) == score)
    if not mention:
        return None
    *_, last_line = "", *_TRAINING_LINE.findall(text, mention.value_start)
    for unit, names in _PROGRESS.items():
        then, last = (
            [count for name, count in counters.items() if name in names]
            for counters in (mention.counters, counters_in(last_line))
        )
        # One of the two may count from 0.
        if then and last and then[0] + 1 < FULL_LENGTH * last[0]:
            return unit, then[0], last[0]
    return None


def _candidates(mentions: Sequence[Mention]) -> list[Mention]:
    """The last line of each form that may hold the final score, in the order printed."""
    last: dict[tuple[str, ...], Mention] = {}
    furthest: dict[tuple[str, ...], Mention] = {}
    repeated = set()
    for each in mentions:
        if last.pop(each.form, None):
            repeated.add(each.form)
        last[each.form] = each
        if not _is_further(furthest.get(each.form, each), each):
            furthest[each.form] = each
    scores = [each for each in last.values() if each.kind in ("score", "unsure")]
    latest = next((each for each in reversed(scores) if each.value is not None), None)

    def may_be_newer(each: Mention) -> bool:
        """A script may print its line another way when the score is its best so far."""
        if latest is None:
            return each.kind == "best" and bool(each.counters)
        if each.kind == "no score" or each.value_start < latest.value_start:
            return False
        if each.kind == "best" and not (each.counters and latest.counters):
            return each.form[0] in {s.form[0] for s in scores}
        announces = each.kind == "improved" or ("new" in each.label and each.form in repeated)
        return announces or _is_further(each, latest)

    found = [each for each in last.values() if each in scores or may_be_newer(each)]
    # `epoch 7` after `epoch 10` may be a return to the best checkpoint.
    found += [furthest[each.form] for each in found if furthest[each.form] is not each]
    found.sort(key=lambda each: each.value_start)
    # One line that is a dump of all epochs has as many forms.
    found = found[-200:]
    return [a for n, a in enumerate(found) if not any(_replaces(b, a) for b in found[n + 1 :])]


def _is_further(a: Mention, b: Mention) -> bool:
    shared = [name for name in a.counters if name in b.counters]
    return [a.counters[name] for name in shared] > [b.counters[name] for name in shared]


def _replaces(later: Mention, earlier: Mention) -> bool:
    """Whether a line of another form is plainly a later value of the same quantity."""
    if earlier.value is None:
        return later.value is not None
    if later.line_start == earlier.line_start or later.kind not in ("score", "best"):
        return False
    # A last evaluation is often called final, or printed as the `tensor(0.31)` that it returned.
    is_tensor = re.match(r"[\w.]+\(", later.line[later.value_start - later.line_start :])
    new_in_label = set(later.label) - set(earlier.label)
    is_final = "final" in new_in_label or bool(
        is_tensor and not (later.counters or earlier.counters)
    )
    redrawn = later.in_progress_bar and earlier.in_progress_bar and later.label == earlier.label
    same_subject = new_in_label | (later.words - earlier.words) <= {"final"}
    return same_subject and (is_final or redrawn or _is_further(later, earlier))


def _keep_to(labels: Collection[str], candidates: list[Mention]) -> list[Mention]:
    """Those with a known label, and any later one that would leave their value out of date."""
    own = [each for each in candidates if " ".join(each.label) in labels]
    later = candidates[candidates.index(own[-1]) + 1 :] if own else []
    return own + [each for each in later if each.value is None or _is_further(each, own[-1])]


def _rounding(value: Decimal | None) -> Decimal:
    """Half of the last digit that was printed."""
    exponent = value.as_tuple().exponent if value is not None else 0
    return Decimal("0.5").scaleb(exponent if isinstance(exponent, int) else 0)


def _agree(values: Sequence[Decimal | None]) -> bool:
    def equal(a: Decimal | None, b: Decimal | None) -> bool:
        if a is None or b is None:
            return False
        if not (a.is_finite() and b.is_finite()):
            return a.is_finite() == b.is_finite()
        # One of them may have been in single precision.
        return abs(a - b) <= max(_rounding(a), _rounding(b)) + abs(a) / 10**7

    return all(equal(a, b) for a in values for b in values)


def _offer(mention: Mention, text: str, variable: re.Pattern[str]) -> Candidate:
    """With the loosest pattern whose last match is this very value."""
    line, start = mention.line, mention.value_start - mention.line_start
    if mention.value is None:
        return Candidate(line.strip(), None, None)
    before, after = line[:start], re.sub(r"^\S*", "", line[start:]).rstrip()
    decimals = re.compile(r"[-+]?\d*\.\d+(?:e[-+]?\d+)?")
    patterns = [
        rf"^{_generalize(before, variable)}(\S+)",
        rf"^{_generalize(before, variable)}(\S+){_generalize(after, variable)} *$",
        rf"^{_generalize(before, decimals)}(\S+)",
    ]
    # The same form may come again, under a heading.
    if below := re.compile(r"\n(.*[A-Za-z].*)").search(text, mention.value_start):
        patterns.append(rf"{patterns[0]}(?=[\s\S]*^{_generalize(below[1][:80], variable)})")
    if mention.in_progress_bar or len(before) > 200:
        name = re.findall(r"[^\d,]*$", before[-40:])[0].lstrip()
        patterns = [rf"{mark}{_generalize(name, variable)}(\S+)" for mark in ("", r"\d/\d.*")]
    for pattern in patterns:
        *_, last = None, *re.finditer(pattern, text, re.MULTILINE)
        if last and last.start(1) == mention.value_start:
            return Candidate(line.strip(), float(mention.value), pattern)
    return Candidate(line.strip(), float(mention.value), None)


def _generalize(text: str, variable: re.Pattern[str]) -> str:
    """A pattern for the text, with any padding, and anything in place of its variable parts.

    It has no quotes, so that it can be typed between them.
    """
    pieces = re.split(r"\s*\0(?:\S*\0)?", variable.sub("\0", text))
    pieces = [re.sub(r"[][.^$*+?{}\\|()]", r"\\\g<0>", piece) for piece in pieces]
    pieces = [re.sub("['\"]", ".", re.sub(r"\s+", r"\\s+", piece)) for piece in pieces]
    return r"\s*\S+".join(pieces)
