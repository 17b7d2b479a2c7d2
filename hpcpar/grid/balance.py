"""Blocks of equal work."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from hpcpar.grid.layout import Layout, by_weight
from hpcpar.io.errors import InputError

if TYPE_CHECKING:
    from hpcpar.grid.field import Field

_LEVELS = 1000
"""Weights are rounded to so many whole levels, whose sums do not depend on the present blocks."""
_COST_OF_SURFACE = 4
"""A cell on a block's surface counts as so many more of the heaviest cells."""


def balanced_layout(work: Field) -> Layout:
    """Of the present layout and those whose slabs weigh alike, the one whose heaviest block is lightest. Collective."""
    grid, world, heaviest = work.grid, work.grid.world, work.max()
    if work.components or not 0 <= work.min() <= heaviest < np.inf:
        raise InputError("the work must be one finite number, 0 or more, for each cell")
    weights = np.ceil(world.to_host(work.owned) * (_LEVELS / (heaviest or 1))).astype(np.int32)
    planes = []
    for axis, (n, owned) in enumerate(zip(grid.shape, grid.slices, strict=True)):
        mine = np.zeros(n, np.int64)
        mine[owned] = weights.sum(axis=tuple(a for a in range(grid.ndim) if a != axis))
        planes.append(world.sum(mine).tolist())

    def cost(layout: Layout) -> int:
        loads = np.zeros(world.size, np.int64)
        for rank, box in layout.overlaps(grid._layout.box(world.rank)):
            part = tuple(slice(lo - s.start, hi - s.start) for (lo, hi), s in zip(box, grid.slices, strict=True))
            loads[rank] = weights[part].sum()
        sizes = [hi - lo for lo, hi in layout.box(world.rank)]
        surface = sum(np.prod(sizes) // n for n, blocks in zip(sizes, layout.ranks, strict=True) if blocks > 1)
        loads[world.rank] += _COST_OF_SURFACE * _LEVELS * surface
        return int(world.sum(loads).max())

    return min([grid._layout, *by_weight(planes, world.size, grid.halo)], key=cost)
