"""Chosen columns of a run of a text file's rows, with whole numbers kept whole."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcpar.io.errors import InputError
from hpcpar.io.table import cells_of
from hpcpar.io.text import Lines, is_number

_ROWS_AT_ONCE = 50_000
_WHOLE = ("id", "type")


def filled(lines: Lines) -> Lines:
    """The lines that are neither empty nor comments."""
    return (line for line in lines if line[1].lstrip(' \t\n\xa0\x1a,;|"')[:1] not in "#")


class Columns(NamedTuple):
    """Rows of `width` cells, of which those at `places` are wanted. The names "id" and "type" are whole numbers."""

    path: Path
    width: int
    places: Mapping[str, int]
    separator: str | None = None

    def read(self, lines: Lines, rows: range, total: int) -> dict[str, NDArray[Any]]:
        """Each wanted column over `rows`, where the `total` rows begin at the next line. Ids default to the rows."""
        seen = sum(1 for _ in itertools.islice(lines, min(rows.start, 2**62)))
        mine, parts = itertools.islice(lines, min(rows.stop - rows.start, 2**62)), [self._slowly([])]
        while batch := list(itertools.islice(mine, _ROWS_AT_ONCE)):
            parts.append(self._quickly(batch) or self._slowly(batch))
            seen += len(batch)
        if seen < rows.stop:
            raise InputError(f"{self.path} is truncated: it holds {seen} of the {total} rows that it announces")
        found = {name: self._joined([part[name] for part in parts]) for name in self.places}
        return {"id": np.arange(rows.start, rows.stop)} | found

    def _quickly(self, batch: list[tuple[int, str]]) -> dict[str, NDArray[Any]] | None:
        """None for anything but clean rows. Whole numbers may be spelled as reals, as `numpy.savetxt` does."""
        texts = [text for _, text in batch]
        for whole in ("i8", "f8"):
            kinds = {place: whole if name in _WHOLE else "f8" for name, place in self.places.items()}
            with contextlib.suppress(ValueError):
                row = np.dtype([(str(place), kinds.get(place, "U1")) for place in range(self.width)])
                table = np.loadtxt(texts, row, delimiter=self.separator, ndmin=1)
                found = {name: table[str(place)].copy() for name, place in self.places.items()}
                counts = {name: found[name] for name in _WHOLE if name in found}
                if whole == "i8" or all(np.all((abs(c) < 2**53) & (c == np.rint(c))) for c in counts.values()):
                    return found | {name: column.astype(np.int64) for name, column in counts.items()}
        return None

    def _slowly(self, batch: list[tuple[int, str]]) -> dict[str, NDArray[Any]]:
        found: dict[str, list[Any]] = {name: [] for name in self.places}
        for number, text in batch:
            cells, where = cells_of(text, self.separator), f"{self.path}, line {number}"
            if not (max(self.places.values()) + 1 if self.separator else self.width) <= len(cells) <= self.width:
                raise InputError(f"{where}: {len(cells)} values, where a row has {self.width}")
            for name, place in self.places.items():
                if not is_number(cell := cells[place]):
                    raise InputError(f"{where}: {cell!r:.40} is not a number, as {name} must be")
                fits = name in _WHOLE and abs(float(cell)) < 1e20 and -(2**63) <= Decimal(cell) < 2**64
                if name in _WHOLE and not (fits and int(Decimal(cell)) == Decimal(cell)):
                    raise InputError(
                        f"{where}: column {place + 1} is the {name}, a whole number of 64 bits, not {cell:.40}"
                    )
                found[name].append(int(Decimal(cell)) if name in _WHOLE else float(cell))
        return {name: np.array(values, object if name in _WHOLE else float) for name, values in found.items()}

    def _joined(self, parts: list[NDArray[Any]]) -> NDArray[Any]:
        column = np.concatenate([part for part in parts if len(part)] or parts)
        if column.dtype != object:
            return column
        if (unsigned := column.max(initial=0) >= 2**63) and column.min() < 0:
            raise mixed_ids(self.path)
        return column.astype(np.uint64 if unsigned else np.int64)


def mixed_ids(path: Path) -> InputError:
    """The error for ids that no one type of 64 bits holds."""
    return InputError(f"{path} has both negative ids and ids of 2^63 or more, which do not fit 64 bits together")
