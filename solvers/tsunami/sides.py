"""The four sides of the domain, as kernels that fill the halo beyond them."""

from __future__ import annotations

import math
from typing import NamedTuple

import hpcpar as hp
from hpcpar.solvers.tsunami.scheme import HALO, Array

SIDES = {"west": (1, "low"), "east": (1, "high"), "south": (0, "low"), "north": (0, "high")}
"""The axis and the end of each. The last two also fill the corners, from the halos of the first two."""


class Side(NamedTuple):
    """Where a side lies in this rank's arrays."""

    axis: int
    outward: int
    """+1 or -1."""
    last: int
    """The index of the cells just inside."""
    cells: int
    """The number of owned cells along the axis."""

    @classmethod
    def of(cls, grid: hp.Grid, name: str) -> Side:
        """The side called "west", "east", "south" or "north"."""
        axis, end = SIDES[name]
        cells = grid.slices[axis].stop - grid.slices[axis].start
        return cls(axis, 1, HALO + cells - 1, cells) if end == "high" else cls(axis, -1, HALO, cells)


def inside(j: int, i: int, side: Side, steps: int) -> tuple[int, int]:
    """The cell that lies `steps` inward of the outermost one, in line with the halo cell (j, i)."""
    index = side.last - side.outward * min(steps, side.cells - 1)
    return (index, i) if side.axis == 0 else (j, index)


@hp.kernel
def wall(j: int, i: int, depth: Array, velocity: Array, bed: Array, side: Side) -> None:
    """The mirror image of the water inside."""
    at = inside(j, i, side, abs((j if side.axis == 0 else i) - side.last) - 1)
    depth[j, i], bed[j, i] = depth[at], bed[at]
    velocity[1 - side.axis, j, i] = -velocity[1 - side.axis, at[0], at[1]]
    velocity[side.axis, j, i] = velocity[side.axis, at[0], at[1]]


@hp.kernel
def open_side(j: int, i: int, depth: Array, velocity: Array, bed: Array, side: Side, start: Array) -> None:
    """The same surface and velocity as just inside: waves leave, or pass along the side, and none comes in.

    The outer face gets the sill of the cell's inner face. Were it wider, any flow through the cell would change
    its level, and so itself, without bound. From ground that began dry, water runs off down the same slope.
    """
    at, behind = inside(j, i, side, 0), inside(j, i, side, 1)
    across, floor = velocity[1 - side.axis, at[0], at[1]], max(bed[at], bed[behind])
    if start[at] == -math.inf:
        depth[j, i] = depth[at]
        bed[j, i] = bed[at] - (floor - bed[at]) * abs((j if side.axis == 0 else i) - side.last)
        across = side.outward * abs(across)
    else:
        depth[j, i], bed[j, i] = max(depth[at] - (floor - bed[at]), 0.0), floor
    velocity[1 - side.axis, j, i], velocity[side.axis, j, i] = across, velocity[side.axis, at[0], at[1]]
