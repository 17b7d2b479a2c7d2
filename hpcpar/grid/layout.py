"""Which rank owns which cells. Plain data, made without MPI."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hpcpar.device.base import Box
from hpcpar.io.errors import InputError


@dataclass(frozen=True)
class Layout:
    """A grid cut by planes. Blocks are numbered in C order, and block n belongs to rank n."""

    cuts: tuple[tuple[int, ...], ...]
    """Along each axis, where each block begins, and then the number of cells."""

    @property
    def ranks(self) -> tuple[int, ...]:
        """The number of blocks along each axis."""
        return tuple(len(cuts) - 1 for cuts in self.cuts)

    def place(self, rank: int) -> tuple[int, ...]:
        """A block's position among the blocks."""
        ranks = self.ranks
        return tuple(rank // math.prod(ranks[axis + 1 :]) % n for axis, n in enumerate(ranks))

    def rank(self, place: Sequence[int]) -> int:
        """The owner of the block at a position."""
        ranks = self.ranks
        return sum(p * math.prod(ranks[axis + 1 :]) for axis, p in enumerate(place))

    def box(self, rank: int) -> Box:
        """A rank's cells, in global indices."""
        return tuple((cuts[p], cuts[p + 1]) for cuts, p in zip(self.cuts, self.place(rank), strict=True))

    def overlaps(self, box: Box) -> Iterator[tuple[int, Box]]:
        """Each rank that owns a part of `box`, with that part."""
        spans = [
            range(bisect.bisect_right(cuts, lo) - 1, bisect.bisect_left(cuts, hi))
            for cuts, (lo, hi) in zip(self.cuts, box, strict=True)
        ]
        for place in itertools.product(*spans):
            pieces = zip(self.cuts, place, box, strict=True)
            yield self.rank(place), tuple((max(lo, cuts[p]), min(hi, cuts[p + 1])) for cuts, p, (lo, hi) in pieces)


def decompose(
    shape: Sequence[int], size: int, halo: int, periodic: Sequence[bool], ranks: Sequence[int] | None = None
) -> Layout:
    """The layout on `size` ranks with the least surface between ranks; blocks differ by at most one cell an axis.

    `ranks` fixes the number of blocks along some axes, and has 0 for the others.
    """
    fixed = tuple(ranks or [0] * len(shape))
    most = [max(1, n // max(halo, 1)) for n in shape]  # a block must be able to fill its neighbor's halo
    options = list(_factorings(size, most, fixed))
    if not options:
        raise InputError(_why_not(shape, size, halo, most, fixed))

    def cost(blocks: tuple[int, ...]) -> tuple[int, ...]:
        planes = [p if wraps and p > 1 else p - 1 for p, wraps in zip(blocks, periodic, strict=True)]
        surface = sum(count * math.prod(shape) // n for count, n in zip(planes, shape, strict=True))
        return surface, *reversed(blocks)  # on a tie, keep rows long: they vectorize, and pack faster

    best = min(options, key=cost)
    return Layout(tuple(tuple(n * b // p for b in range(p + 1)) for n, p in zip(shape, best, strict=True)))


def by_weight(weights: Sequence[Sequence[int]], size: int, halo: int) -> Iterator[Layout]:
    """Each way to cut the grid so that its slabs along every axis weigh alike, given the weight of each plane."""
    least = max(halo, 1)
    for blocks in _factorings(size, [max(1, len(planes) // least) for planes in weights], [0] * len(weights)):
        cuts = []
        for planes, count in zip(weights, blocks, strict=True):
            below, edges = list(itertools.accumulate(planes, initial=0)), [0]
            for n in range(1, count):
                ideal = bisect.bisect_left(below, below[-1] * n / count)
                edges.append(min(max(ideal, edges[-1] + least), len(planes) - (count - n) * least))
            cuts.append((*edges, len(planes)))
        yield Layout(tuple(cuts))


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


def _why_not(shape: Sequence[int], size: int, halo: int, most: Sequence[int], fixed: Sequence[int]) -> str:
    if not any(_factorings(size, [size] * len(shape), fixed)):
        return f"ranks={tuple(fixed)} does not multiply to the number of ranks, {size}; give 0 for an axis left free"
    free = [0] * len(shape)
    cells = " x ".join(map(str, shape))
    problem = f"{cells} cells are too few for {size} ranks with a halo of {halo}: a block would be too thin"
    if any(_factorings(size, most, free)):
        return f"{problem} with ranks={tuple(fixed)}; at most {tuple(most)} ranks along the axes would work"
    fewer = next(n for n in range(min(size, math.prod(most)), 0, -1) if any(_factorings(n, most, free)))
    return f"{problem}. {fewer} rank{'s' * (fewer > 1)} would work" + (
        f", and at most {math.prod(most)}" if math.prod(most) > fewer else ""
    )
