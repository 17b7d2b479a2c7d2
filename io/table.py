"""Tables of numbers in text, as people and spreadsheets save them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcpar.io.errors import InputError
from hpcpar.io.text import LONGEST_LINE, is_number, lines_of, open_text, with_exponents

MOST_VALUES = 50_000_000
"""In a table that is read whole."""
_TITLE_LINES = 1000
_ROWS_AT_ONCE = 100_000
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Table(NamedTuple):
    """A table whose layout is known, and whose rows are still in the file."""

    path: Path
    names: list[str]
    """The heading of each column, in lower case; empty if there is none."""
    columns: int
    separator: str | None
    first_line: int
    remarks: int = 0
    """So many headed columns of words follow the others, and are passed over."""

    def chunks(self) -> Iterator[NDArray[np.float64]]:
        """The rows, some at a time. Empty rows and comments are passed over, and empty cells are NaN."""
        with open_text(self.path) as file:
            lines = (line for _, line in itertools.islice(lines_of(file), self.first_line - 1, None))
            number, sure, doubt = self.first_line, False, None
            while batch := list(itertools.islice(lines, _ROWS_AT_ONCE)):
                if self.separator != "," and not sure:
                    words = re.findall(r"[-+]?\d*,\d+", "".join(line.partition("#")[0] for line in batch))
                    sure, doubt = not all(map(_GROUPED.fullmatch, words)), doubt or next(iter(words), None)
                yield self._parse(batch, number)
                number += len(batch)
        if doubt and not sure:
            raise InputError(f"{self.path}: is the comma in {doubt} decimal, or for thousands? Write a point, or none")

    def _parse(self, lines: list[str], first: int) -> NDArray[np.float64]:
        try:
            if is_number(next(iter(cells_of(lines[0], self.separator)), "")):
                rows = np.loadtxt(lines, delimiter=self.separator, ndmin=2)
                if rows.shape[1] == self.columns:
                    return rows
        except ValueError:
            pass  # an odd row: the slow way copes with it, or names it
        found = []
        for number, line in enumerate(lines, first):
            if cells := cells_of(line, self.separator):
                del cells[self.columns : self.columns + self.remarks]
                if len(cells) > self.columns or (len(cells) < self.columns and not self.separator):
                    raise InputError(
                        f"{self.path}, line {number}: {len(cells)} values, where the table has {self.columns}"
                    )
                if bad := next((cell for cell in cells if cell and not is_number(cell)), None):
                    raise InputError(f"{self.path}, line {number}: {bad!r:.40} is not a number")
                found.append([float(cell or "nan") for cell in cells] + [np.nan] * (self.columns - len(cells)))
        return np.reshape(found, (-1, self.columns))

    def read(self) -> NDArray[np.float64]:
        """All rows."""
        chunks: list[NDArray[np.float64]] = []
        for chunk in self.chunks():
            chunks.append(chunk)
            if sum(part.size for part in chunks) > MOST_VALUES:
                raise InputError(f"{self.path} holds more than the {MOST_VALUES:,} values that such a table may")
        return np.vstack(chunks)


def _split(line: str, separator: str | None) -> list[str]:
    cells = [cell.strip().strip("\"'").strip() for cell in line.split(separator)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def cells_of(line: str, separator: str | None) -> list[str]:
    """A row's cells, with numbers spelled as `float` takes them."""
    text = with_exponents(line.partition("#")[0].replace("\u2212", "-"))
    return _split(text if separator == "," else text.replace(",", "."), separator)


def _separator(line: str) -> str | None:
    """The separator, if the line is a row of numbers; None stands for spaces."""
    if ";" in line or "|" in line:
        return ";" if ";" in line else "|"
    if "," in line and not re.search(r"[\d\"]\s+[-+\d\"]", line):  # else the commas are decimal
        return ","
    return None


def open(path: Path) -> Table:
    """The table in a file. It begins at the first row of two or more numbers; the last line above may name them."""
    with open_text(path) as file:
        lines = list(itertools.islice(iter(lambda: file.readline(LONGEST_LINE), ""), _TITLE_LINES))
    for number, line in enumerate(lines):
        separator = _separator(line.partition("#")[0])
        cells = cells_of(line, separator)
        if (
            len(cells) > 1
            and is_number(cells[0])
            and sum(map(is_number, cells)) >= len(list(filter(None, cells))) / 2 + 0.5
        ):
            return _described(path, lines, number, separator)
    raise InputError(f"{path} holds no grid or table of numbers in UTF-8 text, within its first {_TITLE_LINES} lines")


def _described(path: Path, lines: list[str], first: int, separator: str | None) -> Table:
    """The table whose first row of numbers is `lines[first]`."""

    def headings(line: str) -> list[str]:
        names = _split(line.lstrip("#% ").lower(), separator or ("\t" if "\t" in line.strip() else None))
        return names if separator else list(filter(None, names))

    rows = [cells for line in lines[first:] if (cells := cells_of(line, separator))]
    above = [(n, headings(line)) for n, line in enumerate(lines[:first]) if line.strip(" \t\n,;|-=")]
    (_, higher), (number, names) = [(0, []), (0, []), *above][-2:]
    alike = len(higher) == len(names) == len(rows[0]) and not lines[number].lstrip().startswith(("#", "%"))
    if alike and any(map(is_number, names)) and not any(map(is_number, higher)):  # a damaged row under the headings
        first, names = number, higher
    columns = width = max(len(rows[0]), len(names) if separator else 0)
    if len(names) != width:
        return Table(path, [""] * width, width, separator, first + 1)
    while any(last := [row[columns - 1] for row in rows if len(row) >= columns]) and not any(map(is_number, last)):
        columns -= 1
    return Table(path, names[:columns], columns, separator, first + 1, width - columns)
