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
def open_side(
    j: int, i: int, depth: Array, velocity: Array, bed: Array, side: Side, outside: Array, wave: float, g: float
) -> None:
    """Waves leave, and only `wave`, an elevation, comes in. `outside` has the surface and velocity that lie beyond.

    The outgoing Riemann invariant u + 2 c is the cell's own, and the incoming one, u - 2 c, is the outside's.
    Copying the cell instead would leave the level free to drift, which over a rough bed grows without bound.
    Where the outside is dry, water runs off down the same slope, and none comes back.
    """
    at, behind, place = inside(j, i, side, 0), inside(j, i, side, 1), i if side.axis == 0 else j
    h, floor = depth[at], bed[at]
    u, along = side.outward * velocity[1 - side.axis, at[0], at[1]], velocity[side.axis, at[0], at[1]]
    c, still = math.sqrt(g * h), outside[0, place] - floor
    if not still > 0:
        floor -= max(bed[behind] - floor, 0.0) * abs((j if side.axis == 0 else i) - side.last)
        u = abs(u)
    elif u <= c or h == 0:
        c_still, c_wave = math.sqrt(g * still), math.sqrt(g * max(still + wave, 0.0))
        u_wave = side.outward * outside[2 - side.axis, place] - 2.0 * (c_wave - c_still)
        if u_wave < -c_wave:  # a supercritical inflow: no wave gets out
            h, u = max(still + wave, 0.0), u_wave
        else:
            change = 0.5 * (u_wave - u) - (c_wave - c)
            c_new = max(c - 0.5 * change, 0.0)
            h, u = max(h + (c_new - c) * (c_new + c) / g, 0.0), u + change
        along = outside[1 + side.axis, place] if u < 0 else along
    depth[j, i], bed[j, i] = h, floor
    velocity[1 - side.axis, j, i], velocity[side.axis, j, i] = side.outward * u, along
