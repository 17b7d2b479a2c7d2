"""Which cells each level has, and which ranks own them. Pure functions.

A coarse cell joins two cells along each halved axis. Where their number is odd, the last stays alone.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from hpcpar.core.layout import CartesianLayout, Layout
from hpcpar.grid.decomposition import decompose

_SMALLEST_BLOCK = 512
"""With fewer cells than this for each rank, messages cost more than the work."""
_GATHERED_BLOCK = 16 * _SMALLEST_BLOCK


def ratios(shape: Sequence[int], spacing: Sequence[float]) -> tuple[int, ...]:
    """2 for each axis to halve, and 1 for the others.

    A pointwise smoother smooths only along the axes of the shortest cells. So only those are halved (semi-coarsening),
    until the cells are nearly cubes.
    """
    shortest = min((h for h, n in zip(spacing, shape, strict=True) if n > 1), default=0)
    return tuple(2 if n > 1 and h <= math.sqrt(2) * shortest else 1 for h, n in zip(spacing, shape, strict=True))


def gathered(layout: Layout, periodic: Sequence[bool], size: int) -> CartesianLayout:
    """The layout in which a level is coarsened: its own, if that is cut by planes into blocks that are large enough."""
    cells = math.prod(layout.shape)
    if isinstance(layout, CartesianLayout):
        thinnest = min((b - a for cuts in layout.cuts if len(cuts) > 2 for a, b in itertools.pairwise(cuts)), default=2)
        if len(layout) == 1 or (thinnest >= 2 and cells >= _SMALLEST_BLOCK * len(layout)):
            return layout
    return decompose(layout.shape, max(1, min(len(layout), size, cells // _GATHERED_BLOCK)), 2, periodic)


def coarsened(layout: CartesianLayout, by: Sequence[int]) -> CartesianLayout:
    """As `Layout.coarsened`, with a ratio for each axis. No block of a `gathered` layout is lost."""
    return layout.with_cuts([[-(-cut // ratio) for cut in cuts] for cuts, ratio in zip(layout.cuts, by, strict=True)])
