"""Weighted graphs, as Gset files, edge lists or Matrix Market files."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from hpcpar.io import table
from hpcpar.io.columns import Columns, Lines, filled, lines_of
from hpcpar.io.errors import InputError
from hpcpar.io.text import is_number, open_text

MOST_VERTICES, MOST_EDGES, MOST_ISOLATED = 1 << 25, 1 << 28, 1 << 20
_LARGEST = 1e30


def read(path: Path) -> Any:
    """The symmetric matrix of weights, in compressed rows. Repeated edges are added, and loops are dropped."""
    if path.exists() and path.stat().st_size > 32 * MOST_EDGES:
        raise InputError(f"{path} is too large for the {MOST_EDGES:,} edges that a graph may have")
    with open_text(path) as file:
        banner = next(lines_of(file), (0, ""))[1].lower().split()
    market = banner[:1] == ["%%matrixmarket"]
    if market and not (
        len(banner) == 5
        and banner[2] == "coordinate"
        and banner[3] != "complex"
        and banner[4] in ("general", "symmetric")
    ):
        raise InputError(
            f"{path}, line 1: a graph is a real coordinate matrix, general or symmetric, not {' '.join(banner[2:]):.60}"
        )
    found = table.open(path)

    def rows(file: Any) -> Lines:
        lines = filled(itertools.islice(lines_of(file), found.first_line - 1, None))
        return (line for line in lines if not line[1].startswith("%"))

    with open_text(path) as file:
        head = [table.cells_of(text, found.separator) for _, text in itertools.islice(rows(file), 2)]
    with open_text(path) as file:
        count = sum(1 for _ in rows(file))
    first, width = [float(cell) for cell in itertools.takewhile(is_number, head[0])], len(head[-1])
    headed = market or (
        (len(first) == 2 and (width == 3 or first[1] == count - 1) and not any(found.names[:2]))
        or len(head[0]) > len(first)
    )
    if headed and first[-1] != count - 1:
        raise InputError(f"{path}, line {found.first_line}: it announces {first[-1]:.0f} edges, and {count - 1} follow")
    if market and (len(first) != 3 or first[0] != first[1]):
        raise InputError(f"{path}, line {found.first_line}: a graph's matrix must be square")
    if width not in (2, 3):
        raise InputError(
            f"{path}, line {found.first_line}: an edge is two vertices and perhaps a weight, not {width} values"
        )
    places = {name: n for n, name in enumerate(("first vertex", "second vertex", "weight")[:width])}
    with open_text(path) as file:
        columns = Columns(path, width, places, found.separator).read(rows(file), range(headed, count), count)
    ends, weights = (
        np.array([columns["first vertex"], columns["second vertex"]]),
        columns.get("weight", np.ones(count - headed)),
    )
    base = 1 if headed or not (ends == 0).any() else 0
    limit = min(2 * len(weights) + MOST_ISOLATED, MOST_VERTICES)
    if headed and not (1 <= first[0] <= limit and first[0] % 1 == 0):
        raise InputError(
            f"{path}, line {found.first_line}: {first[0]:g} vertices; with these edges there may be 1 to {limit:,}"
        )
    last = int(first[0]) if headed else limit
    with np.errstate(invalid="ignore"):
        sound = ((ends >= base) & (ends <= last) & (ends % 1 == 0)).all(axis=0) & (abs(weights) < _LARGEST)
    for bad in np.flatnonzero(~sound)[:1].tolist():
        with open_text(path) as file:
            number, text = next(itertools.islice(rows(file), bad + headed, None))
        raise InputError(
            f"{path}, line {number}: {text.strip()!r:.60} needs vertices from {base} to {last:,}, "
            f"and a weight below {_LARGEST:g}"
        )
    vertices, keep = last if headed else int(ends.max()) + 1 - base, ends[0] != ends[1]
    matrix = scipy.sparse.csr_array((weights[keep], (ends[:, keep] - base).astype(np.int32)), (vertices, vertices))
    whole = market and banner[4] == "general" and not (matrix != matrix.T).nnz
    return matrix if whole else (matrix + matrix.T).tocsr()
