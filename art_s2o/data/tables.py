"""A table in a CSV file: a header, columns of numbers, and one of labels."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer
import numpy as np

from art_s2o.data.samples import Samples

SUFFIXES = (".csv", ".tsv")
MAX_BYTES = 2**30
_LABELS = ("label", "target", "class", "y")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?"}
_TRUTH = {"true": "1", "false": "0"}


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def _class_name(cell: str) -> str:
    """1, 1.0 and 1,0 are one class, and so are TRUE and True."""
    whole = re.fullmatch(r"\+?(-?\d+)([.,]0{1,2})?", cell)
    return whole[1] if whole else cell.lower() if cell.lower() in _TRUTH else cell


@dataclass
class Table:
    """The cells of a file by column, and the line that each row is on."""

    path: Path
    cells: dict[str, Sequence[str]]
    lines: list[int]

    @classmethod
    def read(cls, path: Path) -> "Table":
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"{path} is larger than {MAX_BYTES >> 30} GiB; save it as an .npz file")
        text = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
        content = re.sub(r"\Asep=.\r?\n", "\n", str(text or ""))
        header = re.sub('"[^"]*"', "", content.lstrip("\r\n")).partition("\n")[0]
        delimiter = max("\t;,|", key=header.count)
        reader = csv.reader(io.StringIO(content, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            lines = [(reader.line_num, list(map(_plain, row))) for row in reader if any(map(str.strip, row))]
        except csv.Error as error:
            raise ValueError(f"cannot read line {reader.line_num} of {path}: {error}") from None
        if len(lines) < 2:
            raise ValueError(f"{path} is no table with a header and rows, in UTF-8, UTF-16 or Windows-1252")
        names, rows = lines[0][1], dict(lines[1:])
        for line, row in rows.items():
            if any(row[len(names) :]):
                raise ValueError(f"line {line} of {path} has {len(row)} cells, and the header has {len(names)}")
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise ValueError(f"{path} has two columns called {twice[0]!r}; its first line must name each once")
        cells = {}
        for place, column in enumerate(zip(*(row + [""] * len(names) for row in rows.values()), strict=False)):
            if place < len(names) and not re.fullmatch(r"(Unnamed: \d+)?", names[place]):
                cells[names[place]] = column
            elif place and any(column):  # a first column without a name is the index that pandas and R write
                raise ValueError(f"column {place + 1} of {path} has no name")
        return cls(path, dict(cells), list(rows))

    def _column(self, name: str) -> Sequence[str]:
        if name not in self.cells:
            raise ValueError(f"{self.path} has no column {name!r}; it has {', '.join(list(self.cells)[:40])}")
        return self.cells[name]

    def _whole_column(self, name: str, missing: set[str]) -> Sequence[str]:
        for line, cell in zip(self.lines, column := self._column(name), strict=True):
            if cell.lower() in missing:
                raise ValueError(f"the column {name!r} has a missing value in line {line} of {self.path}")
        return column

    def label(self, name: str | None) -> str:
        """The column of labels: ``name``, or the only one with a usual name."""
        usual = [column for column in self.cells if column.lower() in _LABELS] if name is None else [_plain(name)]
        if len(usual) != 1:
            raise ValueError(
                f"it is unclear which column of {self.path} holds the labels; name it with --label. "
                f"Its first line has {', '.join(list(self.cells)[:40])}"
            )
        self._column(usual[0])
        return usual[0]

    def features(self, label: str | None, ignored: Sequence[str]) -> list[str]:
        left_out = {self.label(label), *(name for name in map(_plain, ignored) if self._column(name))}
        if not (names := [name for name in self.cells if name not in left_out]):
            raise ValueError(f"{self.path} has no column beside its labels")
        return names

    def labels(self, name: str | None) -> list[str]:
        return list(map(_class_name, self._whole_column(self.label(name), {"", "nan", "#n/a", "?"})))

    def classes(self, name: str | None) -> list[str]:
        """In numerical order if all are whole numbers, else in alphabetical order."""
        names = set(self.labels(name))
        if len(names) > 20 and 2 * len(names) > len(self.lines):
            raise ValueError(
                f"the column {self.label(name)!r} has {len(names):,} different values, so it holds no classes"
            )
        return sorted(names, key=int if all(re.fullmatch(r"-?\d+", name) for name in names) else str)

    def _has_decimal_commas(self, columns: dict[str, Sequence[str]]) -> bool:
        commas, points = (
            {cell: name for name, column in columns.items() for cell in column if mark in cell and _is_number(cell)}
            for mark in ",."
        )
        grouped = all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in commas)
        if commas and (points or grouped):
            cell, name = next(iter(commas.items()))
            raise ValueError(
                f"it is unclear whether the comma of {cell} in the column {name!r} of {self.path} marks decimals or "
                "thousands; save the numbers without a thousands separator, and with one decimal mark"
            )
        return bool(commas)

    def numbers(self, names: Sequence[str]) -> np.ndarray:
        columns = {name: self._whole_column(name, _MISSING) for name in names}
        mark = "," if self._has_decimal_commas(columns) else "."
        x = np.empty((len(self.lines), len(columns)), np.float32)
        for place, (name, column) in enumerate(columns.items()):
            cells = [_TRUTH.get(cell.lower(), cell).replace(mark, ".") for cell in column]
            for line, cell, given in zip(self.lines, cells, column, strict=True):
                if not _is_number(cell):
                    raise ValueError(
                        f"the column {name!r} of {self.path} holds text, such as {given[:40]!r} in line {line}; "
                        "turn it into numbers, or leave it out with --ignore"
                    )
            x[:, place] = cells
        return x

    def samples(self, features: Sequence[str], label: str | None, classes: Sequence[str]) -> Samples:
        places, labels = {name: place for place, name in enumerate(classes)}, self.labels(label)
        if unknown := set(labels) - set(places):
            raise ValueError(f"{min(unknown)!r} in {self.path} is not one of the classes {', '.join(classes[:20])}")
        return Samples(self.numbers(features), [places[name] for name in labels])


_is_number = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII).fullmatch
