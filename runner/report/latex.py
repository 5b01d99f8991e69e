"""comparison.tex: each ranking's table, for a paper."""

import re
import unicodedata
from collections.abc import Sequence

from runner.analysis.verdict import Verdict
from runner.report import task_summary
from runner.report.formatting import about, title
from runner.report.sentences import headline
from runner.report.table import table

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
% With graphicx too, a table that is too wide is scaled down.
\expandafter\ifx\csname @nodocument\endcsname\relax\def\runnerend{}\else
\documentclass{article}\usepackage[margin=15mm]{geometry}\usepackage{booktabs,graphicx}
\def\runnerend{\end{document}}\begin{document}\fi
"""


def latex(verdict: Verdict) -> str:
    lines = [_OPENING]
    for study in verdict.across_tasks:
        caption = f"{task_summary.caption(study)} {task_summary.headline(study)}"
        lines += _table(caption, *task_summary.table(study), align="l")
    for ranking in verdict.rankings:
        subject = title(ranking) if ranking.study else about(ranking)
        lines += _table(f"{subject}. {headline(ranking)}", *table(ranking), align="r")
    if not verdict.rankings:
        lines.append("No run has finished.")
    return "\n".join([*lines, "\\runnerend\n"])


def _table(caption: str, headings: list[str], rows: list[list[str]], align: str) -> list[str]:
    return [
        r"\begin{table}[!ht]\centering\small",
        rf"\caption{{{_escaped(caption)}}}",
        rf"\sbox0{{\begin{{tabular}}{{l{align * (len(headings) - 2)}l}}",
        *(r"\toprule", _row(headings), r"\midrule", *map(_row, rows), r"\bottomrule"),
        r"\end{tabular}}",
        r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
        "\\usebox0\n\\end{table}\n",
    ]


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
