"""`hp.Tree`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from hpcpar.comm.world import World
from hpcpar.device.base import Array
from hpcpar.io.errors import InputError
from hpcpar.particles import kernels
from hpcpar.particles.kernels import COUNT, DEEPEST, LIST, MARK, Nodes

_NO_LIMIT = 2**62
_SEARCH_COST = 1000


class Tree:
    """A binary tree of bounding boxes over this rank's (n, 3) `positions`, on the device. Nothing here is collective.

    With `upper`, the items are boxes from `positions` to `upper`. A leaf holds at most `leaf` items.

    Kernels can walk it. `order` lists the items so that each node's follow one another. A row of `links` holds a
    node's first child, which the second follows, or 0 for a leaf; and the start and stop of its items in `order`.
    `bounds` is (nodes, 2, 3): the lower and upper corners. Node 0 is the root, and no path has 96 nodes.
    """

    def __init__(self, world: World, positions: Any, *, upper: Any = None, leaf: int = 16) -> None:
        xp, self._world = world.xp, world
        self._lower = xp.ascontiguousarray(xp.asarray(positions, np.float64))
        self._upper = self._lower if upper is None else xp.ascontiguousarray(xp.asarray(upper, np.float64))
        if self._lower.shape[1:] != (3,) or self._upper.shape != self._lower.shape or leaf < 1:
            raise InputError(f"a tree takes (n, 3) positions and a leaf of 1 or more, not {self._lower.shape}, {leaf}")
        if not xp.isfinite(self._lower).all():
            raise InputError("a tree's positions must be finite")
        self.order = xp.arange(len(self._lower))
        levels = self._grow(leaf)
        self.links, self._widths = xp.concatenate(tuple(levels)), [len(level) for level in levels]
        self.bounds = self._enclose(*self._corners)
        del self._corners  # a tree that kernels walk need not keep this copy

    def _grow(self, leaf: int) -> list[Array]:
        """The links of each level. Nodes are cut where their items' Morton keys first differ."""
        xp, count = self._world.xp, len(self.order)
        keys, starts, stops = xp.zeros(count, np.int64), xp.zeros(1, np.int64), xp.full(1, count, np.int64)
        levels: list[Array] = []
        while len(starts):
            inner = stops - starts > leaf
            children = sum(map(len, levels)) + len(starts) + 2 * (xp.cumsum(inner) - 1)
            levels.append(xp.stack((children * inner, starts, stops), axis=1))
            starts, stops = starts[inner], stops[inner]
            middles = (starts + stops) // 2
            if len(levels) + count.bit_length() < DEEPEST - 1:  # from there on, only halving keeps the tree low
                if (alike := keys[starts] == keys[stops - 1]).any():
                    self._sort(keys, starts[alike], stops[alike])
                self._world.apply(kernels.split, len(starts), middles, starts, stops, keys, cost=50)
            starts, stops = xp.stack((starts, middles), axis=1).ravel(), xp.stack((middles, stops), axis=1).ravel()
        return levels

    def _sort(self, keys: Array, starts: Array, stops: Array) -> None:
        """Give runs of items new keys, within each run's own bounds, and sort them. No cluster is too tight."""
        world, xp, sizes = self._world, self._world.xp, stops - starts
        if len(starts) == 1:
            places: Any = slice(starts[0].item(), stops[0].item())
            positions, groups = self._lower.take(self.order[places], axis=0), xp.zeros(sizes[0].item(), np.int64)
            bounds = xp.asarray(extent_of(positions)[None])
        else:
            ends, groups = xp.cumsum(sizes), runs(xp, sizes)
            places = xp.arange(len(groups)) + (stops - ends)[groups]
            positions, bounds = self._lower.take(self.order[places], axis=0), xp.empty((len(starts), 2, 3))
            links = xp.stack((0 * ends, ends - sizes, ends), axis=1)
            world.apply(kernels.enclose, len(starts), bounds, 0, links, positions, positions, cost=100)
        # Each side is doubled until the box is nearly a cube. So the curve's halvings leave no slivers.
        new, sides = xp.empty(len(groups), np.int64), xp.maximum(bounds[:, 1] - bounds[:, 0], 1e-200)
        sides = sides * xp.exp2(xp.rint(xp.log2(sides.max(axis=1, keepdims=True) / sides)))
        world.apply(kernels.encode, len(new), new, positions, groups, bounds, sides)
        ranking = xp.argsort(new) if len(starts) == 1 else xp.lexsort(xp.stack((new, groups)))
        keys[places], self.order[places] = new[ranking], self.order[places][ranking]

    def _enclose(self, lower: Array, upper: Array) -> Array:
        bounds, first = self._world.xp.empty((len(self.links), 2, lower.shape[1])), len(self.links)
        for width in reversed(self._widths):
            first -= width
            self._world.apply(kernels.enclose, width, bounds, first, self.links, lower, upper, cost=50)
        return bounds

    @functools.cached_property
    def _corners(self) -> tuple[Array, Array]:
        lower = self._lower.take(self.order, axis=0)
        return lower, lower if self._upper is self._lower else self._upper.take(self.order, axis=0)

    def enclose(self, values: Any) -> Array:
        """The least and the greatest of the items' `values` under each node, as (nodes, 2)."""
        column = self._world.xp.asarray(values, np.float64).take(self.order).reshape(-1, 1)
        return self._enclose(column, column).reshape(-1, 2)

    def within(self, centers: Any, radius: Any) -> tuple[Array, Array]:
        """The items no farther than `radius`, one number or one for each, from each of (m, 3) `centers`.

        Returns `(offsets, items)`: those of center `i` are `items[offsets[i] : offsets[i + 1]]`, in ascending order.
        """
        xp = self._world.xp
        centers = xp.ascontiguousarray(xp.asarray(centers, np.float64))
        radii = xp.zeros(len(centers)) + xp.asarray(radius, np.float64)
        if centers.shape[1:] != (3,) or radii.ndim != 1 or not ((radii >= 0).all() and xp.isfinite(centers).all()):
            raise InputError("a search takes finite (m, 3) centers, and radii that are not negative")
        counts = self._count(centers, radii, _NO_LIMIT)
        offsets = xp.concatenate((xp.zeros(1, np.int64), xp.cumsum(counts)))
        items = xp.empty(offsets[-1].item(), np.int64)
        self._search(LIST, items, offsets, centers, radii)
        bases = runs(xp, counts) * len(self.order)
        return offsets, xp.sort(items + bases) - bases

    def _count(self, centers: Array, radii: Array, limit: int) -> Array:
        """The number of items in each ball, or some number above `limit`."""
        counts = self._world.xp.zeros(len(centers), np.int64)
        self._search(COUNT, counts, self._world.xp.full(1, limit, np.int64), centers, radii)
        return counts

    def _union(self, centers: Array, radii: Array) -> Array:
        """The items that lie in any of the balls."""
        marks = self._world.xp.zeros(len(self.order), np.int64)
        self._search(MARK, marks, self.order, centers, radii)
        return self._world.xp.flatnonzero(marks)

    def _search(self, action: int, found: Array, places: Array, centers: Array, radii: Array) -> None:
        nodes = Nodes(self.links, self.bounds, *self._corners, self.order)
        count = len(centers) if len(self.order) and len(found) else 0
        self._world.apply(kernels.search, count, action, found, places, centers, radii, nodes, cost=_SEARCH_COST)


def runs(xp: Any, sizes: Array) -> Array:
    """Each index `i`, `sizes[i]` times over. CuPy's own `repeat` takes no array of sizes."""
    ends = xp.cumsum(sizes)
    if not len(ends):
        return ends
    return xp.cumsum(xp.bincount(ends)[:-1])


def extent_of(positions: Array) -> np.ndarray[Any, Any]:
    """The lower and upper corner of (n, 3) positions, on the host; infinite and inverted if there are none."""
    if not len(positions):
        return np.array([[np.inf] * 3, [-np.inf] * 3])
    return np.array([[positions[:, k].min().item(), positions[:, k].max().item()] for k in range(3)]).T.copy()
