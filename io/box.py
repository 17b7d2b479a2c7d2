"""The region that holds a set of points."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpcpar.io.errors import InputError

_EPSILON = 2.0**-52


class Box:
    """A box in three dimensions, with walls or periodic sides along each axis.

    `extent` is `(lo, hi)` for each axis, and `periodic` is one bool, or one for each axis. `Box.triclinic` makes a
    slanted one. `origin` and `opposite` are its first and last corners, and the rows of `vectors` are its edges.
    """

    def __init__(self, extent: ArrayLike = ((0, 1),) * 3, periodic: bool | Sequence[bool] = False) -> None:
        lo, hi = _numbers(extent, (3, 2), "extent").T
        if not np.all(lo < hi):
            raise InputError(f"a box must end above where it begins along each axis, unlike {np.c_[lo, hi].tolist()}")
        if np.shape(periodic) not in ((), (3,)) or np.asarray(periodic).dtype.kind not in "bi":
            raise InputError(f"periodic is one bool, or one for each of the three axes, not {periodic!r}")
        self.origin, self.opposite, self.vectors = lo, hi, np.diag(hi - lo)
        self.periodic = tuple(map(bool, np.broadcast_to(periodic, 3)))

    @classmethod
    def triclinic(cls, origin: ArrayLike, vectors: ArrayLike, periodic: bool | Sequence[bool] = False) -> Box:
        """The box that the three rows of `vectors` span from `origin`."""
        box = cls(periodic=periodic)
        box.origin, box.vectors = _numbers(origin, (3,), "origin"), _numbers(vectors, (3, 3), "vectors")
        box.opposite = box.origin + box.vectors.sum(axis=0)
        longest = np.abs(box.vectors).max(axis=1, keepdims=True)
        if not longest.all() or abs(np.linalg.det(box.vectors / longest)) < 1e-9:
            raise InputError(f"the box's vectors {box.vectors.tolist()} span no volume")
        return box

    def with_periodic(self, periodic: bool | Sequence[bool]) -> Box:
        """The same box, with other axes periodic."""
        box = copy.copy(self)
        box.periodic = Box(periodic=periodic).periodic
        return box

    def __repr__(self) -> str:
        if self.is_upright:
            return f"Box({np.c_[self.origin, self.opposite].tolist()}, periodic={self.periodic})"
        return f"Box.triclinic({self.origin.tolist()}, {self.vectors.tolist()}, periodic={self.periodic})"

    @property
    def is_upright(self) -> bool:
        """Whether the edges point along x, y and z, in that order."""
        return bool(np.array_equal(self.vectors, np.diag(np.abs(self.vectors.diagonal()))))

    def fraction(self, positions: Any, axis: int) -> Any:
        """How far along an edge each of (n, 3) positions lies, from 0 to 1 inside the box. On either device."""
        dual = np.linalg.inv(self.vectors)[:, axis].tolist()
        # Term by term: a matrix product's last bits would depend on how many rows a rank holds.
        return sum((positions[:, k] - float(self.origin[k])) * dual[k] for k in range(3) if dual[k])

    def _blur(self, axis: int) -> float:
        """A bound on the rounding of `fraction`, and of the sum that gave a position from its fractions."""
        farthest = np.abs(self.origin) + np.abs(self.vectors).sum(axis=0)
        return float(8 * _EPSILON * farthest @ np.abs(np.linalg.inv(self.vectors)[:, axis]))

    def outside(self, positions: Any, axis: int) -> Any:
        """Whether each position lies beyond an axis's two sides; for slanted sides, by more than rounding."""
        if self.is_upright:
            return (positions[:, axis] < float(self.origin[axis])) | (positions[:, axis] > float(self.opposite[axis]))
        return abs(self.fraction(positions, axis) - 0.5) > 0.5 + self._blur(axis)

    def wrap(self, positions: Any) -> None:
        """Move (n, 3) positions by whole periods into the box, in place, on either device. Those inside stay put."""
        for axis in np.flatnonzero(self.periodic).tolist():
            if not self.is_upright:
                periods = np.floor(self.fraction(positions, axis) + self._blur(axis))
                for k, length in enumerate(self.vectors[axis].tolist()):
                    positions[:, k] -= periods * length
                continue
            x, lo, hi = positions[:, axis], float(self.origin[axis]), float(self.opposite[axis])
            if (strayed := (x < lo) | (x >= hi)).any():
                old = x[strayed]
                new = old - np.floor((old - lo) / (hi - lo)) * (hi - lo)
                new[(new < lo) | (new >= hi) | (old == hi)] = lo
                x[strayed] = new


def _numbers(given: ArrayLike, shape: tuple[int, ...], name: str) -> NDArray[np.float64]:
    try:
        values = np.array(given, np.float64)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.shape != shape or not np.all(np.abs(values) < 1e100):
        raise InputError(f"a box's {name} must be {' x '.join(map(str, shape))} numbers below 1e100, not {given!r}")
    return values
