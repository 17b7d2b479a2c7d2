"""Weighted graphs, as Gset files, edge lists or Matrix Market files."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from hpcpar.io import table
from hpcpar.io.columns import Columns, filled
from hpcpar.io.errors import InputError
from hpcpar.io.text import Lines, is_number, lines_of, open_text

MOST_VERTICES, MOST_ISOLATED, MOST_BYTES = 1 << 25, 1 << 20, 1 << 31
_LARGEST = 1e30
_ENDS = {"first vertex": ("source", "from"), "second vertex": ("target", "to")}
_HEADINGS = _ENDS | {"weight": ("weight", "weights", "w", "value")}
_LABELS = "", "id", "index", "unnamed: 0", "label", "type", "timeset"
"""Columns that pandas, R and Gephi add."""


def read(path: Path) -> Any:
    """The symmetric matrix of weights, in compressed rows. Repeated edges are added, and loops are dropped."""
    symmetry = _market_symmetry(path)
    try:
        found = table.open(path)
    except InputError as error:
        raise InputError(f"{path} lists no edges: each is a row of two vertices, by number and not by name") from error
    with _rows(found) as rows:
        head = [table.cells_of(text, found.separator) for _, text in itertools.islice(rows, 2)]
        count = len(head) + sum(1 for _ in rows)
    first, width = [float(cell) for cell in itertools.takewhile(is_number, head[0])], len(head[-1])
    where = f"{path}, line {found.first_line}"
    named = {} if symmetry else _named(found)
    if head[0][2:] == ["{}"]:  # networkx's, for an edge with no attributes
        named = {key: n for n, key in enumerate(_ENDS)}
    headed = bool(symmetry) or (not named and len(first) == 2 and (width == 3 or len(head[0]) > 2 or count == 1))
    if not headed:
        _refuse_damaged_start(found)
    if headed and first[-1] != count - 1:
        raise InputError(f"{where}: it announces {first[-1]:.0f} edges, and {count - 1} follow")
    if symmetry and (len(first) != 3 or first[0] != first[1]):
        raise InputError(f"{where}: a graph's matrix must be square")
    remarks = 0 if headed else found.remarks
    if (width := width if headed else found.columns) not in (2, 3) and not named:
        raise InputError(f"{where}: an edge is two vertices and perhaps a weight, not {width} values")
    places = named or {name: n for n, name in enumerate(list(_HEADINGS)[:width])}
    with _rows(found) as rows:
        columns = Columns(path, width + remarks, places, found.separator).read(rows, range(headed, count), count)
    ends = np.array([columns["first vertex"], columns["second vertex"]])
    weights = columns.get("weight", np.ones(count - headed))
    if (
        not (headed or named)
        and width == 2
        and first[1] == count - 1
        and ((ends >= 1) & (ends <= first[0]))[:, 1:].all()
    ):
        headed, ends, weights = True, ends[:, 1:], weights[1:]  # Gset without weights

    base, last = int(headed or not (ends == 0).any()), min(2 * len(weights) + MOST_ISOLATED, MOST_VERTICES)
    if headed and not (1 <= first[0] <= last and first[0] % 1 == 0):
        raise InputError(f"{where}: {first[0]:g} vertices; with these edges there may be 1 to {last:,}")
    last = int(first[0]) if headed else last
    sound = ((ends >= base) & (ends <= last) & (ends == np.rint(ends))).all(axis=0) & (abs(weights) < _LARGEST)
    for bad in np.flatnonzero(~sound)[:1].tolist():
        with _rows(found) as rows:
            number, text = next(itertools.islice(rows, bad + headed, None))
        raise InputError(
            f"{path}, line {number}: {text.strip()!r:.60} needs vertices from {base} to {last:,}, "
            f"and a weight below {_LARGEST:g}"
        )
    vertices, keep = last if headed else int(ends.max()) + 1 - base, ends[0] != ends[1]
    matrix = scipy.sparse.csr_array((weights[keep], (ends[:, keep] - base).astype(np.int32)), (vertices, vertices))
    return matrix if symmetry == "general" and not (matrix != matrix.T).nnz else (matrix + matrix.T).tocsr()


def _named(found: table.Table) -> dict[str, int]:
    """The columns of an edge list, if any of its headings is known. Vertices that are not named come first."""
    names = found.names
    places = {key: n for key, known in _HEADINGS.items() for n, name in enumerate(names) if name in known}
    others = [n for n, name in enumerate(names) if name not in _LABELS and n not in places.values()]
    if not any(names) or len(others) == len(names):
        return {}
    if not places and len(others) == 3:
        return dict(zip(_HEADINGS, others, strict=True))
    places |= {key: others.pop(0) for key in _ENDS if key not in places and others}
    if others and "weight" not in places:
        raise InputError(f"{found.path}: is the column {names[others[0]]!r} the weight? Head it so, or remove it")
    return places if set(_ENDS) <= set(places) else {}


def _refuse_damaged_start(found: table.Table) -> None:
    """Nothing counts an edge list's rows, so a first one with a slip in it would pass for a title."""
    with open_text(found.path) as file:
        above = list(filled(itertools.islice(lines_of(file), found.first_line - 1)))
    for number, text in above[-1:]:
        cells = table.cells_of(text, found.separator)
        if len(cells) == 3 and sum(map(is_number, cells)) == 2 and not text.startswith("%"):
            raise InputError(f"{found.path}, line {number}: {text.strip()!r:.60} is no edge; begin a title with #")


def _market_symmetry(path: Path) -> str | None:
    """What a Matrix Market file's first line says; None for any other file."""
    with open_text(path, MOST_BYTES) as file:
        match next((text for _, text in lines_of(file) if text.strip()), "").lower().lstrip("%").split():
            case ["matrixmarket", _, "coordinate", "real" | "integer" | "pattern", "general" | "symmetric" as kind]:
                return kind
            case ["matrixmarket", *rest]:
                what = f"{' '.join(rest):.60}"
                raise InputError(f"{path}: a graph is a real coordinate matrix, general or symmetric: {what}")
    return None


@contextlib.contextmanager
def _rows(found: table.Table) -> Iterator[Lines]:
    with open_text(found.path) as file:
        lines = filled(itertools.islice(lines_of(file), found.first_line - 1, None))
        yield (line for line in lines if not line[1].startswith("%"))
