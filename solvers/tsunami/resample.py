"""From a raster's points to a grid's cells, one axis at a time."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hpcpar.io.raster import Raster
from hpcpar.solvers.tsunami.domain import Domain

_NEGLIGIBLE = 1e-5
"""A weight this small is rounding in the coordinates. Without it, cells on a raster's points get its very values."""
_VALUES_AT_ONCE = 1 << 25


def edges(points: NDArray[np.float64], step: float) -> NDArray[np.float64]:
    """The bounds of the stretch that each point stands for."""
    first, last = (points[1] - points[0], points[-1] - points[-2]) if len(points) > 1 else (step, step)
    return np.concatenate([[points[0] - first / 2], (points[1:] + points[:-1]) / 2, [points[-1] + last / 2]])


def _weights(points: NDArray[np.float64], step: float, centers: NDArray[np.float64], size: float) -> sparse.csr_array:
    """For each cell, the mean over the points within it, or else a linear interpolation; no weights beyond the data."""
    bounds, rows = edges(points, step), []
    for center in centers.tolist():
        if not bounds[0] - _NEGLIGIBLE * size <= center <= bounds[-1] + _NEGLIGIBLE * size:
            rows.append((np.empty(0, int), np.empty(0)))
            continue
        after = min(max(int(np.searchsorted(points, center)), 1), len(points) - 1)
        if after and size < points[after] - points[after - 1]:
            share = min(max((center - points[after - 1]) / (points[after] - points[after - 1]), 0), 1)
            index, weight = np.array([after - 1, after]), np.array([1 - share, share])
        else:
            lo, hi = center - size / 2, center + size / 2
            index = np.arange(
                max(int(np.searchsorted(bounds, lo)) - 1, 0), min(int(np.searchsorted(bounds, hi)), len(points))
            )
            weight = np.minimum(bounds[index + 1], hi) - np.maximum(bounds[index], lo)
        kept = weight > _NEGLIGIBLE * weight.max()
        rows.append((index[kept], weight[kept] / weight[kept].sum()))
    indices, weights = map(np.concatenate, zip(*rows, strict=True))
    starts = np.cumsum([0] + [len(index) for index, _ in rows])
    return sparse.csr_array((weights, indices, starts), shape=(len(centers), len(points)))


def onto(domain: Domain, raster: Raster) -> NDArray[np.float64]:
    """The raster on this rank's cells; NaN beyond it, and where it has a hole. Only the window needed is read."""
    grid = domain.grid
    if domain.degrees:
        raster = raster.from_longitude(*grid.extent[1])
    down, across = (
        _weights(points, raster.spacing[1 - axis], domain.centers(axis)[grid.slices[axis]], grid.spacing[axis])
        for axis, points in enumerate((raster.y, raster.x))
    )
    values = np.full((down.shape[0], across.shape[0]), np.nan)
    if down.nnz and across.nnz:
        columns = slice(int(across.indices.min()), int(across.indices.max()) + 1)
        band = max(1, _VALUES_AT_ONCE // (columns.stop - columns.start) // int(np.diff(down.indptr).max()))
        for top in range(0, len(values), band):
            if (part := down[top : top + band]).nnz:
                rows = slice(int(part.indices.min()), int(part.indices.max()) + 1)
                values[top : top + band] = (across[:, columns] @ (part[:, rows] @ raster.read(rows, columns)).T).T
    values[np.diff(down.indptr) == 0] = values[:, np.diff(across.indptr) == 0] = np.nan
    values[np.isinf(values)] = np.nan
    return values
