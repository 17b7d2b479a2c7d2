"""Gridded x, y, z text, one point to a line in any order: also GeoClaw's topo type 1."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from hpcpar.io import table
from hpcpar.io.errors import InputError
from hpcpar.io.raster import Raster, Values, arrange

_X, _Y = re.compile(r"(x|lon\w*|east\w*)\b"), re.compile(r"(y|lat\w*|north\w*)\b")
_MOST_GAPS = 20
"""Points that fill less than one in so many of their grid's places are taken to be scattered."""


def open(path: Path) -> Raster:
    """The grid in a file. Each reading streams through all of it, and keeps only its window."""
    found = table.open(path)
    if found.columns != 3:
        raise InputError(f"{path} is no ESRI or GeoClaw grid, and has {found.columns} columns, not x, y and z")
    named = [next((n for n, name in enumerate(found.names) if axis.match(name)), None) for axis in (_X, _Y)]
    cx, cy = (0, 1) if named[0] is None or named[1] is None else (named[0], named[1])
    cz = 3 - cx - cy
    x, y, points = np.empty(0), np.empty(0), 0
    for chunk in found.chunks():
        x, y, points = np.union1d(x, chunk[:, cx]), np.union1d(y, chunk[:, cy]), points + len(chunk)
        if len(x) * len(y) > _MOST_GAPS * path.stat().st_size:
            break
    if len(x) * len(y) > _MOST_GAPS * points:
        raise InputError(f"{path}: its points are scattered, not on a grid; grid them first, as with gdal_grid")

    def read(rows: slice, columns: slice) -> Values:
        window = np.full((rows.stop - rows.start, columns.stop - columns.start), np.nan)
        for chunk in found.chunks():
            j, i = np.searchsorted(y, chunk[:, cy]) - rows.start, np.searchsorted(x, chunk[:, cx]) - columns.start
            inside = (j >= 0) & (j < window.shape[0]) & (i >= 0) & (i < window.shape[1])
            at, z = (j[inside], i[inside]), chunk[inside, cz]
            before, window[at] = window[at], z
            if len(twice := np.flatnonzero(np.isfinite(z) & ((window[at] != z) | (np.abs(before - z) > 0)))):
                point = chunk[inside][twice[0]]
                raise InputError(f"{path} has two different values at x = {point[cx]:.10g}, y = {point[cy]:.10g}")
        window[~(np.abs(window) < 1e30) | np.isin(window, (-9999, -99999, -32768))] = np.nan
        return window

    name = found.names[cx]
    degrees = True if re.search("lon|deg", name) else False if re.search(r"east|\bm\b", name) else None
    return arrange(path, x, y, read, degrees=degrees, positive="unclear" if "depth" in found.names[cz] else None)
