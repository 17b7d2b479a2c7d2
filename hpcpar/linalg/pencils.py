"""The layouts that a transform along every axis passes through. Pure functions.

A line is transformed by the one rank that holds all of it. The axes are taken from the last to the first on any number
of ranks, so that each value meets the same operations in the same order. On p x q ranks, the numbers of blocks are

    (p, q, 1)  ->  (p, 1, q)  ->  (1, p, q)

and each transpose is among q or p ranks. With q = 1 these pencils are slabs, and the first transpose drops out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from hpcpar.core.layout import CartesianLayout, Layout

_IMBALANCE = 1.25
"""To save messages, a block may be this much larger than need be."""


class Stage(NamedTuple):
    """Axes that no block cuts, in the order of their transforms, and the layouts before and after these."""

    axes: tuple[int, ...]
    before: CartesianLayout
    after: CartesianLayout


def stages(layout: Layout, size: int, last_length: int) -> list[Stage]:
    """The stages for values that start in `layout` on `size` ranks. The last axis comes out with `last_length`."""
    last = len(layout.shape) - 1
    before = layout
    if not (isinstance(before, CartesianLayout) and before.ranks[last] == 1):
        before = _uncut_along(last, layout.shape, size, [])
    after = before.with_cuts([*before.cuts[:last], (0, last_length)])
    in_planes = last == 2 and after.ranks[1] == 1
    found = [Stage((2, 1) if in_planes else (last,), before, after)]
    for axis in reversed(range(found[0].axes[-1])):
        if after.ranks[axis] > 1:
            ranks = list(after.ranks)
            ranks[axis], ranks[axis + 1] = ranks[axis + 1], ranks[axis]
            after = _uncut_along(axis, after.shape, size, [ranks])
        found.append(Stage((axis,), after, after))
    return found


def _uncut_along(axis: int, shape: Sequence[int], size: int, preferred: list[list[int]]) -> CartesianLayout:
    """The first layout with small enough blocks: of the `preferred` numbers of blocks, then slabs, then pencils."""
    others = [other for other in range(len(shape)) if other != axis]
    pairs = [(p, size // p) for p in range(1, 1 + min(size, shape[others[0]] if others else 1))]
    pairs.sort(
        key=lambda pair: -pair[0] if pair[1] == 1 else sum(pair)
    )  # the squarest pencils need the fewest messages
    options = list(preferred)
    for pair in pairs:
        counts = dict(zip(others, pair, strict=False))
        options.append([counts.get(other, 1) for other in range(len(shape))])

    def largest_block(ranks: list[int]) -> int:
        return math.prod(-(-n // count) for n, count in zip(shape, ranks, strict=True))

    least = min(map(largest_block, options))
    ranks = next(option for option in options if largest_block(option) <= _IMBALANCE * least)
    blocks = map(min, ranks, shape)
    return CartesianLayout([[n * b // p for b in range(p + 1)] for n, p in zip(shape, blocks, strict=True)])
