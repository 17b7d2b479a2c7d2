"""Rasters that are tiles of one data set: evenly spaced on the same lattice, and touching."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
import scipy.sparse

from hpcpar.io.gridded.raster import Raster, Values

_OFF_LATTICE = 0.01
"""How far a point may lie from the lattice, in steps, because its coordinates were rounded."""


def _window(tile: Raster, lattice: Raster) -> tuple[slice, slice] | None:
    """A tile's rows and columns, counted from the first point of `lattice`; None if it does not lie on that."""
    window = []
    for points, origin, step in (tile.y, lattice.y[0], lattice.spacing[1]), (tile.x, lattice.x[0], lattice.spacing[0]):
        places = (points - origin) / step
        start = round(places[0])
        if np.abs(places - start - np.arange(len(points))).max() > _OFF_LATTICE:
            return None
        window.append(slice(start, start + len(points)))
    return window[0], window[1]


def _touch(tile: Raster, other: Raster) -> bool:
    """Whether two rasters lie on one lattice, with no row or column between them."""
    for own, theirs, step in zip((tile.x, tile.y), (other.x, other.y), tile.spacing, strict=True):
        if max(own[0] - theirs[-1], theirs[0] - own[-1]) > 1.5 * step:
            return False
    return bool(_window(tile, tile) and _window(other, tile))


def groups(rasters: Sequence[Raster]) -> list[list[int]]:
    """The numbers of the rasters in each set of two or more tiles. All lie on the lattice of a set's first."""
    if len(rasters) < 2:
        return []
    touching = np.array([[_touch(a, b) for b in rasters] for a in rasters])
    count, labels = scipy.sparse.csgraph.connected_components(touching, directed=False)
    connected = (np.flatnonzero(labels == label).tolist() for label in range(count))
    aligned = ([n for n in group if _window(rasters[n], rasters[group[0]])] for group in connected)
    return [group for group in aligned if len(group) > 1]


def mosaic(tiles: Sequence[Raster], signs: Sequence[int]) -> Raster:
    """One raster of a group's tiles, each times its sign, with NaN between them. The first that has a value wins."""
    first = tiles[0]
    windows = [window for tile in tiles if (window := _window(tile, first))]
    starts = np.array([[along.start for along in window] for window in windows])
    stops = np.array([[along.stop for along in window] for window in windows])
    origin = starts.min(axis=0)

    def read(rows: slice, columns: slice) -> Values:
        low = origin + np.array([rows.start, columns.start])
        high = origin + np.array([rows.stop, columns.stop])
        values = np.full(high - low, np.nan)
        for tile, sign, start, stop in zip(tiles, signs, starts, stops, strict=True):
            shared = np.array([np.maximum(low, start), np.minimum(high, stop)])
            if (shared[0] < shared[1]).all():
                part = values[tuple(map(slice, *(shared - low).tolist()))]
                given = tile.read(*map(slice, *(shared - start).tolist()))
                np.copyto(part, sign * given, where=np.isnan(part))
        return values

    rows, columns = map(np.arange, origin, stops.max(axis=0))
    x = first.x[0] + first.spacing[0] * columns
    y = first.y[0] + first.spacing[1] * rows
    return dataclasses.replace(first, x=x, y=y, read=read)
