"""Choose the planes that cut a grid into one block for each rank. Pure functions."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

from hpcpar.core.errors import InputError
from hpcpar.core.layout import CartesianLayout, Layout, cell_count


def decompose(
    shape: Sequence[int],
    size: int,
    halo: int,
    periodic: Sequence[bool],
    ranks: Sequence[int] | None = None,
    per_node: int = 1,
) -> CartesianLayout:
    """The layout on `size` ranks with the least surface between ranks; blocks differ by at most one cell an axis.

    No block is thinner than the halo along an axis that is cut. If that leaves too few blocks, the layout has as many
    as it can, and the last ranks own none. `ranks` fixes the number of blocks along some axes, with 0 for the others.
    Without it, each run of `per_node` ranks gets a box of blocks, which has the least surface between nodes.
    """
    fixed = tuple(ranks or [0] * len(shape))
    most = [max(1, n // max(halo, 1)) for n in shape]
    if not any(_factorings(size, [size] * len(shape), fixed)):
        raise InputError(
            f"ranks={fixed} does not multiply to the number of ranks, {size}; give 0 for an axis left free"
        )
    if any(count > limit for count, limit in zip(fixed, most, strict=True)):
        raise InputError(
            f"{' x '.join(map(str, shape))} cells are too few for ranks={fixed} with a halo of {halo}: "
            f"a block would be too thin; at most {tuple(most)} ranks along the axes would work"
        )
    counts = range(min(size, math.prod(most)), 0, -1)
    options = next(found for count in counts if (found := list(_factorings(count, most, fixed))))

    def cost(blocks: Sequence[int]) -> tuple[int, ...]:
        planes = [p if wraps and p > 1 else p - 1 for p, wraps in zip(blocks, periodic, strict=True)]
        surface = sum(count * math.prod(shape) // n for count, n in zip(planes, shape, strict=True))
        return surface, *reversed(blocks)  # on a tie, keep rows long: they vectorize, and pack faster

    best = min(options, key=cost)
    node = None
    if ranks is None and 1 < (per_node := math.gcd(per_node, math.prod(best))) < math.prod(best):
        boxes = (box for box in _factorings(per_node, best, fixed) if not any(map(operator.mod, best, box)))
        node = min(boxes, key=lambda box: cost(list(map(operator.floordiv, best, box))))
    cuts = [[n * b // p for b in range(p + 1)] for n, p in zip(shape, best, strict=True)]
    return CartesianLayout(cuts, node=node)


def by_weight(weights: Sequence[Sequence[int]], size: int, halo: int) -> Iterator[CartesianLayout]:
    """Each way to cut the grid so that its slabs along every axis weigh alike, given the weight of each plane."""
    least = max(halo, 1)
    for blocks in _factorings(size, [max(1, len(planes) // least) for planes in weights], [0] * len(weights)):
        cuts = []
        for planes, count in zip(weights, blocks, strict=True):
            below = list(itertools.accumulate(planes, initial=0))
            edges = [0]
            for n in range(1, count):
                ideal = bisect.bisect_left(below, below[-1] * n / count)
                edges.append(min(max(ideal, edges[-1] + least), len(planes) - (count - n) * least))
            cuts.append((*edges, len(planes)))
        yield CartesianLayout(cuts)


def _factorings(size: int, most: Sequence[int], fixed: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """The ways to write `size` as a product with one bounded factor for each axis."""
    if len(most) == 1:
        if size <= most[0] and fixed[0] in (0, size):
            yield (size,)
        return
    small = [d for d in range(1, math.isqrt(size) + 1) if size % d == 0]
    for first in sorted({*small, *(size // d for d in small)}):
        if first <= most[0] and fixed[0] in (0, first):
            yield from ((first, *rest) for rest in _factorings(size // first, most[1:], fixed[1:]))


def check_layout(layout: Layout, shape: tuple[int, ...], halo: int, rank: int) -> int:
    """The number of a rank's cells; `InputError` unless its part of `layout` suits a Grid."""
    if layout.shape != shape:
        raise InputError(f"{layout} is not of the grid's shape, {shape}")
    if len(blocks := layout.blocks_of(rank)) > 1:
        raise InputError(f"on a Grid a rank owns one block or none, but rank {rank} has {len(blocks)} in {layout}")
    for box in map(layout.box, blocks):
        if len(list(layout.overlaps(box))) > 1:
            raise InputError(f"rank {rank}'s block {box} overlaps another")
        if any(hi - lo < min(halo, n) for (lo, hi), n in zip(box, shape, strict=True)):
            raise InputError(f"rank {rank}'s block {box} is thinner than the halo of {halo}")
    return sum(cell_count(layout.box(block)) for block in blocks)
