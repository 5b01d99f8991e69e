"""comparison.tex and methods.md."""

import re
import unicodedata
from collections.abc import Sequence

from runner.analysis.grouping import subject
from runner.analysis.ranking import Ranking
from runner.report.wording import about, listing, test

# A caption, the headings and the rows.
Table = tuple[str, Sequence[str], Sequence[Sequence[str]]]

_ESCAPES = {letter: "\\" + letter for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "-": "-{}",
}
_OPENING = r"""% Compile this on its own, or \input it into a document that uses booktabs.
\expandafter\ifx\csname @nodocument\endcsname\relax\def\runnerend{}\else
\documentclass{article}\usepackage[margin=15mm]{geometry}\usepackage{booktabs}
\def\runnerend{\end{document}}\begin{document}\fi
"""


def latex(tables: Sequence[Table]) -> str:
    lines = [_OPENING]
    for caption, headings, rows in tables:
        lines += [
            r"\begin{table}[!ht]\centering\small",
            rf"\caption{{{_escaped(caption)}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(headings) - 2)}l}}",
            *(r"\toprule", _row(headings), r"\midrule", *map(_row, rows), r"\bottomrule"),
            "\\end{tabular}\n\\end{table}\n",
        ]
    return "\n".join([*lines, *["No run has finished."] * (not tables), "\\runnerend\n"])


def _row(cells: Sequence[str]) -> str:
    # In braces, or a [ or a * that begins a row would belong to the line break before it.
    return " & ".join([f"{{{_escaped(cells[0])}}}", *map(_escaped, cells[1:])]) + r" \\"


def _escaped(text: str) -> str:
    def letter(given: str) -> str:
        if given.isascii() and given.isprintable():
            return _ESCAPES.get(given, given)
        # pdflatex knows the accented letters of Latin-1. Anything else would stop it.
        accented = given <= "ÿ" and (given == "ß" or unicodedata.normalize("NFD", given) != given)
        return given if accented else " " if given.isspace() else f"U+{ord(given):04X}"

    # A hyphen needs its {} only where it would join another into a dash.
    return re.sub(r"-\{\}(?!-)", "-", "".join(map(letter, text)))


def code(text: str) -> str:
    """Users' text in Markdown."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * ("`" in text)
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"


def trained(facts: dict[str, list[object]]) -> str:
    return about({k: [code(v) if isinstance(v, str) else v for v in vs] for k, vs in facts.items()})


def sweep_methods(ranking: Ranking) -> str:
    peaks = sorted({run.peak for run in ranking.runs if run.peak is not None})
    seeds = sorted({len(entry.scores) for entry in ranking.entries if entry.scores} or {0})
    rates = "Each ran at its own rates."
    if len(peaks) == 1:
        rates = f"The peak learning rate was {peaks[0]:.3g}, and was not tuned."
    elif peaks:
        rates = (
            f"Each one's peak learning rate was chosen from a grid between {peaks[0]:.3g} and "
            f"{peaks[-1]:.3g}, by its mean final {code(ranking.tuned_on)}; a rate at which any "
            "seed diverged or failed was not eligible."
        )
    tested = (
        f" Each was compared with the best by {test(ranking)}, at the 5% level, "
        f"Bonferroni-corrected for the number of pairs ({ranking.tests})."
    )
    return (
        f"We compared {listing([code(entry.label) for entry in ranking.entries], most=None)} for "
        f"{trained(subject(ranking.runs))}. {rates} We report the mean final "
        f"{code(ranking.metric)} over {listing(list(map(str, seeds)), 'or')} seeds, with its 95% "
        f"Student-t interval.{tested * bool(ranking.tests)} The result holds at the rates tried, "
        "and the intervals cover the choice of seed, not the sampling of the data.\n"
    )
