"""Which rank owns which cells: a list of boxes and their owners. Plain data, made without MPI.

A box with its owner is a *block*. Blocks are numbered from 0, and do not overlap. A rank may own none, or several.
`Layout` stores its blocks. `CartesianLayout` computes them from the planes that cut a grid, so that its size and its
searches do not grow with the number of ranks.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import zlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hpcpar.core.arrays import Array, IndexBox
from hpcpar.core.errors import InputError


def cell_count(box: IndexBox) -> int:
    """The number of cells in a box."""
    return math.prod(hi - lo for lo, hi in box)


def intersection(a: IndexBox, b: IndexBox) -> IndexBox:
    """The cells that two overlapping boxes share."""
    return tuple((max(lo, low), min(hi, high)) for (lo, hi), (low, high) in zip(a, b, strict=True))


def _check_ratio(ratio: int) -> None:
    if not isinstance(ratio, int | np.integer) or ratio < 1:
        raise InputError(f"the ratio must be one whole number, 1 or more, not {ratio!r}")


class Layout:
    """Boxes of the cells of a grid of `shape`, and the rank that owns each. Nothing here is collective.

    `boxes` has the shape (blocks, axes, 2): a half-open range (lo, hi) of global indices along each axis.
    `owners` has a rank for each. The boxes must not overlap, which a Grid checks. Layouts made alike are equal.

    >>> layout = Layout((6,), boxes=[[(0, 2)], [(2, 3)], [(3, 6)]], owners=[0, 2, 0])
    >>> list(layout.blocks_of(0)), list(layout.blocks_of(1))
    ([0, 2], [])
    >>> list(layout.overlaps(((1, 3),)))
    [(0, ((1, 2),)), (1, ((2, 3),))]
    """

    def __init__(self, shape: Sequence[int], boxes: ArrayLike, owners: ArrayLike) -> None:
        self.shape = tuple(map(int, shape))
        self._boxes = np.array(boxes)
        self._owners = np.array(owners)
        are_whole = self._boxes.dtype.kind in "iu" and self._owners.dtype.kind in "iu"
        if not are_whole or self._owners.ndim != 1 or self._boxes.shape != (len(self._owners), len(self.shape), 2):
            raise InputError(f"a layout takes integer boxes of the shape (n, {len(self.shape)}, 2), and n owners")
        self._boxes = self._boxes.astype(np.int64)
        self._owners = self._owners.astype(np.int64)
        lo, hi = self._boxes[..., 0], self._boxes[..., 1]
        if not ((lo >= 0) & (lo < hi) & (hi <= self.shape)).all() or (self._owners < 0).any():
            raise InputError(f"a layout's boxes must hold cells of the shape {self.shape}, and its owners be ranks")
        self._key: Hashable = self.shape, self._boxes.tobytes(), self._owners.tobytes()

    def __repr__(self) -> str:
        return f"Layout({self.shape}, {len(self)} blocks)"

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self._key == other._key)

    def __hash__(self) -> int:
        return self.digest

    @functools.cached_property
    def digest(self) -> int:
        """A number that is the same in every process for equal layouts."""
        return zlib.crc32(repr(self._key).encode())

    def __len__(self) -> int:
        return len(self._owners)

    def box(self, block: int) -> IndexBox:
        """A block's cells, in global indices."""
        return tuple((lo, hi) for lo, hi in self._boxes[block].tolist())

    def owner(self, block: int) -> int:
        """A block's rank."""
        return int(self._owners[block])

    def blocks_of(self, rank: int) -> Sequence[int]:
        """The blocks of a rank, in ascending order."""
        return [int(block) for block in np.flatnonzero(self._owners == rank)]

    def overlaps(self, box: IndexBox) -> Iterator[tuple[int, IndexBox]]:
        """Each block that holds a part of `box`, with that part, in ascending order."""
        lo, hi = np.array(box).T
        touched = (np.maximum(self._boxes[..., 0], lo) < np.minimum(self._boxes[..., 1], hi)).all(axis=1)
        for block in np.flatnonzero(touched).tolist():
            yield block, intersection(self.box(block), box)

    def owners_of(self, cells: Array, xp: Any = np) -> Array:
        """The rank that owns each row of `cells`, an (n, axes) array of `xp` with global indices; -1 if none does."""
        owners = xp.full(len(cells), -1, np.int64)
        if len(cells):
            columns = (cells[:, axis] for axis in range(len(self.shape)))
            extent = tuple((column.min().item(), column.max().item() + 1) for column in columns)
            for block, part in self.overlaps(extent):
                lo, hi = map(xp.asarray, zip(*part, strict=True))
                owners[((cells >= lo) & (cells < hi)).all(axis=1)] = self.owner(block)
        return owners

    def refined(self, ratio: int) -> Layout:
        """The layout of a grid with `ratio` cells for each of these along each axis. Each rank keeps its region."""
        _check_ratio(ratio)
        return Layout([n * ratio for n in self.shape], self._boxes * ratio, self._owners)

    def extended(self, extra: Sequence[int]) -> Layout:
        """The layout of a grid with `extra` more cells at the end of each axis, which the blocks there take."""
        boxes = self._boxes.copy()
        boxes[..., 1] += np.where(boxes[..., 1] == self.shape, extra, 0)
        return Layout(np.add(self.shape, extra).tolist(), boxes, self._owners)

    def coarsened(self, ratio: int) -> Layout:
        """The layout of a grid with a cell for each `ratio` of these. A coarse cell goes with its first fine cell.

        A block that holds no such cell is dropped, which can leave its rank with none.
        """
        _check_ratio(ratio)
        boxes = -(-np.array([self.box(block) for block in range(len(self))]) // ratio)
        owners = np.array([self.owner(block) for block in range(len(self))])
        kept = (boxes[..., 0] < boxes[..., 1]).all(axis=1)
        return Layout([-(-n // ratio) for n in self.shape], boxes[kept], owners[kept])


class CartesianLayout(Layout):
    """A grid cut by planes. Along each axis, `cuts` has where each block begins, and then the number of cells.

    Blocks are numbered in C order. Block n belongs to rank n, and any further ranks own none. But if there are more
    blocks than `size` ranks, each rank owns a run of them.

    `node` has the blocks along each axis that one node's ranks are to share, which divide the axes' blocks. The nodes
    are then numbered in C order, and so are the blocks within each.
    """

    def __init__(
        self, cuts: Sequence[Sequence[int]], size: int | None = None, node: Sequence[int] | None = None
    ) -> None:
        self.cuts = tuple(map(tuple, cuts))
        self.shape = tuple(axis[-1] for axis in self.cuts)
        self.ranks = tuple(len(axis) - 1 for axis in self.cuts)
        """The number of blocks along each axis."""
        self.node = tuple(node or self.ranks)
        nodes = [count // within for count, within in zip(self.ranks, self.node, strict=True)]
        self._strides = [
            (math.prod(nodes[axis + 1 :]) * math.prod(self.node), math.prod(self.node[axis + 1 :]))
            for axis in range(len(nodes))
        ]
        """For each axis, the step in a block's number from one node to the next, and from one block to the next."""
        self._count = math.prod(self.ranks)
        self._size = min(size or self._count, self._count)
        self._key = self.cuts, self._size, *[self.node] * (self.node != self.ranks)

    def with_cuts(self, cuts: Sequence[Sequence[int]]) -> CartesianLayout:
        """The same blocks and owners, between as many other planes."""
        return CartesianLayout(cuts, self._size, self.node)

    def __len__(self) -> int:
        return self._count

    def place(self, block: int) -> tuple[int, ...]:
        """A block's position among the blocks."""
        axes = zip(self._strides, self.ranks, self.node, strict=True)
        return tuple(block // between * n % count + block // within % n for (between, within), count, n in axes)

    def rank(self, place: Sequence[int]) -> int:
        """The owner of the block at a position."""
        return self.owner(self._block_at(place))

    def _block_at(self, place: Sequence[Any]) -> Any:
        if self.node == self.ranks:  # with arrays on a GPU, each operation is a launch
            return sum(p * within for p, (_, within) in zip(place, self._strides, strict=True))
        return sum(self._offset(axis, p) for axis, p in enumerate(place))

    def _offset(self, axis: int, position: Any) -> Any:
        between, within = self._strides[axis]
        return position // self.node[axis] * between + position % self.node[axis] * within

    def box(self, block: int) -> IndexBox:
        return tuple((cuts[p], cuts[p + 1]) for cuts, p in zip(self.cuts, self.place(block), strict=True))

    def owner(self, block: int) -> int:
        return block * self._size // self._count

    def blocks_of(self, rank: int) -> Sequence[int]:
        start, stop = (-(-r * self._count // self._size) for r in (rank, rank + 1))
        return range(start, min(stop, self._count))

    def overlaps(self, box: IndexBox) -> Iterator[tuple[int, IndexBox]]:
        axes = []
        for axis, (cuts, (lo, hi)) in enumerate(zip(self.cuts, box, strict=True)):
            places = range(max(bisect.bisect_right(cuts, lo) - 1, 0), min(bisect.bisect_left(cuts, hi), len(cuts) - 1))
            axes.append([(self._offset(axis, p), (max(lo, cuts[p]), min(hi, cuts[p + 1]))) for p in places if lo < hi])
        choices = (zip(*choice, strict=True) for choice in itertools.product(*axes))
        found = ((sum(offsets), part) for offsets, part in choices)
        yield from found if self.node == self.ranks else sorted(found)

    def owners_of(self, cells: Array, xp: Any = np) -> Array:
        places = [xp.searchsorted(xp.asarray(cuts), cells[:, a], side="right") - 1 for a, cuts in enumerate(self.cuts)]
        inside = ((cells >= 0) & (cells < xp.asarray(self.shape))).all(axis=1)
        return xp.where(inside, self._block_at(places) * self._size // self._count, -1)

    def refined(self, ratio: int) -> Layout:
        _check_ratio(ratio)
        return self.with_cuts([[cut * ratio for cut in cuts] for cuts in self.cuts])

    def extended(self, extra: Sequence[int]) -> Layout:
        cuts = [(*cuts[:-1], cuts[-1] + more) for cuts, more in zip(self.cuts, extra, strict=True)]
        return self.with_cuts(cuts)

    def coarsened(self, ratio: int) -> Layout:
        _check_ratio(ratio)
        coarse = [[-(-cut // ratio) for cut in cuts] for cuts in self.cuts]
        if all(len(set(cuts)) == len(cuts) for cuts in coarse):
            return self.with_cuts(coarse)
        return super().coarsened(ratio)
