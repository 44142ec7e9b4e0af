"""Tables as text, Markdown, LaTeX and CSV. Every cell stays text in each."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Literal

from tabulate import tabulate

Style = Literal["text", "markdown", "latex", "csv"]
Rows = Sequence[Sequence[str]]

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "²": r"\textsuperscript{2}",
} | {character: "\\" + character for character in "&%$#_{}"}


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def _text(rows: Rows) -> str:
    numeric = (all(re.match(r"[\d-]|$", cell) for cell in column[1:]) for column in zip(*rows, strict=True))
    sides = ["right" if right else "left" for right in numeric] if rows[1:] else None
    return tabulate(rows[1:], rows[0], disable_numparse=True, colalign=sides)


def _markdown(rows: Rows) -> str:
    lines = ["| " + " | ".join(map(escape_markdown, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])


def _latex(rows: Rows) -> str:
    lines = [" & ".join("".join(_LATEX.get(c, c) for c in cell) for cell in row) + r" \\" for row in rows]
    begin = r"\begin{tabular}{" + "l" * len(rows[0]) + "}"
    return "\n".join([begin, r"\hline", lines[0], r"\hline", *lines[1:], r"\hline", r"\end{tabular}"])


def _csv(rows: Rows) -> str:
    buffer = io.StringIO()
    safe = [["'" + cell if re.match(r"[=+@]|-(?!\d+(\.\d+)?$)", cell) else cell for cell in row] for row in rows]
    csv.writer(buffer, lineterminator="\n").writerows(safe)
    return buffer.getvalue().rstrip("\n")


def render(rows: Rows, style: Style = "text") -> str:
    """The first row is the header."""
    flat = [["".join(c if c.isprintable() else " " for c in cell).strip() for cell in row] for row in rows]
    return {"text": _text, "markdown": _markdown, "latex": _latex, "csv": _csv}[style](flat)
