"""ESRI ASCII grids: a header of keywords and values, then the rows from north to south."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from hpcpar.io.errors import InputError
from hpcpar.io.raster import Raster
from hpcpar.io.text import is_number, open_text

_KEYS = ("ncols", "nrows", "xllcorner", "xllcenter", "yllcorner", "yllcenter", "cellsize", "dx", "dy", "nodata_value")
_HEADER_LINES = 100
_CHUNK = 1 << 20
_SEPARATORS = str.maketrans(",;", "  ")


class _Layout(NamedTuple):
    rows: int
    columns: int
    nodata: float
    header_lines: int


def open(path: Path) -> Raster:
    """The grid in a file. Only the header is read here."""
    with open_text(path) as file:
        header, header_lines = _header(path, file)

    def need(*keys: str) -> tuple[str, float]:
        key = next((key for key in keys if key in header), None)
        if key is None or not math.isfinite(header[key]):
            raise InputError(f"{path} is no ESRI ASCII grid: its header gives no {' or '.join(keys)}")
        return key, header[key]

    columns, rows = need("ncols")[1], need("nrows")[1]
    dx, dy = need("cellsize", "dx")[1], need("cellsize", "dy")[1]
    if min(columns, rows) < 1 or columns % 1 or rows % 1 or min(dx, dy) <= 0:
        raise InputError(f"{path}: ncols and nrows must be whole and positive, and the cell size positive")
    if 2 * columns * rows > (size := path.stat().st_size):
        raise InputError(f"{path} is cut short: its {size:,} bytes cannot hold {columns:,.0f} x {rows:,.0f} values")

    def centers(axis: str, count: float, step: float) -> NDArray[np.float64]:
        key, origin = need(f"{axis}llcorner", f"{axis}llcenter")
        return origin + step * (np.arange(count) + 0.5 * key.endswith("corner"))

    layout = _Layout(int(rows), int(columns), header.get("nodata_value", math.nan), header_lines)
    read = functools.partial(_read, path, layout)
    return Raster(path, centers("x", columns, dx), centers("y", rows, dy), (dx, dy), read)


def _header(path: Path, file: TextIO) -> tuple[dict[str, float], int]:
    """The header's values, and the number of lines before the data. Titles and empty lines are passed over."""
    header: dict[str, float] = {}
    for number in range(_HEADER_LINES):
        line = file.readline(1000)
        words = line.translate(_SEPARATORS).replace('"', " ").lower().split()
        if words and words[0] in _KEYS:
            if len(words) != 2 or not is_number(words[1]):
                raise InputError(
                    f"{path}, line {number + 1}: {words[0]} needs one number, with a decimal point: {line.strip()!r}"
                )
            header[words[0]] = float(words[1])
        elif header and words and not words[0].startswith("#"):
            return header, number
    return header, _HEADER_LINES


def _words(file: TextIO) -> Iterator[tuple[str, list[str]]]:
    """The rest of the file in pieces that end between words, each with its words."""
    rest = ""
    while chunk := file.read(_CHUNK):
        text = rest + chunk.translate(_SEPARATORS)
        words = text.split()
        rest = words.pop() if words and not text[-1].isspace() and len(words[-1]) < _CHUNK else ""
        yield text, words
    yield rest, rest.split()


def _read(path: Path, layout: _Layout, rows: slice, columns: slice) -> NDArray[np.float64]:
    """Stream through the file, counting all values but converting and keeping only those in the window."""
    width, expected = layout.columns, layout.rows * layout.columns
    first, last = (layout.rows - rows.stop) * width, (layout.rows - rows.start) * width
    window = np.empty((rows.stop - rows.start) * (columns.stop - columns.start))
    seen, kept, line = 0, 0, layout.header_lines + 1
    with open_text(path) as file:
        for _ in range(layout.header_lines):
            file.readline(1000)
        for text, words in _words(file):
            index = np.arange(max(first, seen), min(last, seen + len(words)))
            wanted = index[(index % width >= columns.start) & (index % width < columns.stop)] - seen
            try:
                window[kept : kept + len(wanted)] = [words[n] for n in wanted.tolist()]
            except ValueError:
                offset, word = next(
                    (n, word) for n, row in enumerate(text.split("\n")) for word in row.split() if not is_number(word)
                )
                raise InputError(f"{path}, line {line + offset}: {word!r:.40} is not a number") from None
            seen, kept, line = seen + len(words), kept + len(wanted), line + text.count("\n")
    if seen != expected:
        cause = "it is cut short" if seen < expected else "is the header wrong, or are decimals written with commas?"
        raise InputError(f"{path} holds {seen:,} values, but ncols x nrows is {expected:,}: {cause}")
    window[np.isclose(window, layout.nodata, rtol=1e-7, atol=0) | np.isinf(window)] = np.nan
    return window.reshape(rows.stop - rows.start, -1)[::-1]


def write(path: Path, values: NDArray[np.floating], corner: tuple[float, float], cell: float, digits: int = 17) -> None:
    """Write (y, x) values, rows ascending, on square cells whose lower left corner is `corner`."""
    rows, columns = values.shape
    header = f"ncols {columns}\nnrows {rows}\nxllcorner {corner[0]}\nyllcorner {corner[1]}\ncellsize {cell}"
    values = np.where(np.isnan(values), -99999, values)
    np.savetxt(path, values[::-1], fmt=f"%.{digits}g", header=f"{header}\nNODATA_value -99999", comments="")
