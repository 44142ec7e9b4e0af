"""Tables as text, Markdown, LaTeX and CSV. Every cell stays text in each."""

import csv
import io
import re
from collections.abc import Sequence

FORMATS = ("text", "markdown", "latex", "csv")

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
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    numeric = [all(re.match(r"[\d-]|$", cell) for cell in column[1:]) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.rjust(w) if right else cell.ljust(w) for cell, w, right in zip(row, widths, numeric, strict=True)
        )
        for row in rows
    ]
    return "\n".join(line.rstrip() for line in [lines[0], "  ".join("-" * width for width in widths), *lines[1:]])


def _markdown(rows: Rows) -> str:
    lines = ["| " + " | ".join(map(escape_markdown, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])


def _latex(rows: Rows) -> str:
    lines = [" & ".join("".join(_LATEX.get(c, c) for c in cell) for cell in row) + r" \\" for row in rows]
    begin = r"\begin{tabular}{" + "l" * len(rows[0]) + "}"
    return "\n".join([begin, r"\hline", lines[0], r"\hline", *lines[1:], r"\hline", r"\end{tabular}"])


def _csv(rows: Rows) -> str:
    buffer = io.StringIO()
    safe = [["'" + cell if cell.startswith(("=", "+", "-", "@")) else cell for cell in row] for row in rows]
    csv.writer(buffer, lineterminator="\n").writerows(safe)
    return buffer.getvalue().rstrip("\n")


def render(rows: Rows, style: str = "text") -> str:
    """The first row is the header."""
    if style not in FORMATS:
        raise ValueError(f"a table's format is one of {', '.join(FORMATS)}, not {style!r}")
    flat = [[" ".join("".join(c if c.isprintable() else " " for c in cell).split()) for cell in row] for row in rows]
    return {"text": _text, "markdown": _markdown, "latex": _latex, "csv": _csv}[style](flat)
