"""Partition the points, each with its observations, so that ranks have equal work and touch few images.

The images are ordered by a k-d tree of their centers, so that neighbors in space are mostly neighbors in the order. A
point's key is the first of its images in that order. The points are sorted by key, and cut into equal sums of work.

The input may have a point on one rank and its observations on any others. They meet at a rendezvous rank, which follows
from the point's number alone. So no rank keeps a table of the others' shares.

All work on points and observations is done on the device.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import hpcpar as hp
from hpcpar.core import clock
from hpcpar.solvers.bundle.camera_shares import AnyCameras
from hpcpar.solvers.bundle.cameras import Flags, Indices, Values
from hpcpar.solvers.bundle.problem import Problem
from hpcpar.solvers.bundle.projection import Array
from hpcpar.solvers.bundle.runs import Runs
from hpcpar.solvers.bundle.schur import Tracks
from hpcpar.solvers.bundle.segments import offsets, sort_by_key

_FEW_IMAGES = 100
"""On one rank the order serves only the cache, and for so few it gains less than finding it takes."""


@hp.kernel
def _first_image(p: int, keys: Array, image: Array, starts: Array) -> None:
    """The least image of each track, or 0 if it is empty."""
    least = image[starts[p]] if starts[p] < starts[p + 1] else np.uint32(0)
    for n in range(starts[p] + 1, starts[p + 1]):
        least = min(least, image[n])
    keys[p] = least


def order_in_space(centers: Values) -> Indices:
    """The order of the (n, 3) `centers` among the leaves of their k-d tree. Not collective."""
    with clock.span("file", "import SciPy's k-d tree"):  # which takes longer than adjusting a small model
        from scipy.spatial import cKDTree

    return np.asarray(cKDTree(centers, leafsize=1).indices)


def _order_images(world: hp.World, cameras: AnyCameras) -> Indices:
    if world.size == 1 and len(cameras.frame_of) <= _FEW_IMAGES:
        return np.arange(len(cameras.frame_of))
    centers = cameras.centers()
    return np.asarray(world.broadcast(None if world.rank else order_in_space(centers)))


def _owners(world: hp.World, keys: Array, work: Array, count: int) -> Array:
    """Each point's rank, when all ranks' points are sorted by key and cut into equal sums of work."""
    xp = world.xp
    if world.size == 1:
        return xp.zeros(len(keys), np.uint32)
    order, starts = sort_by_key(world, keys, count)
    before = offsets(world, work[order])
    mine = world.to_host(xp.diff(before[starts]))
    everyone = world.sum(mine)
    shift = xp.asarray(np.cumsum(everyone) - everyone + world.exscan(mine)) - before[starts[:-1]]
    middles = before[:-1] + shift[keys[order]] + work[order] / 2
    ranks = xp.empty(len(keys), np.uint32)
    ranks[order] = (middles * (world.size / everyone.sum())).astype(np.uint32)
    return ranks


class Partition:
    """This rank's points and observations. Collective.

    Args:
        world: the ranks.
        problem: this rank's share of the input.
        held: (n,), a flag for each point of that share.
        traced: whether `observations_of` will be called, which takes 8 bytes an observation.

    Attributes:
        first, total: the number of the share's first point, and the count of all ranks' points.
        images: (i,), the images that see the points that this rank now owns. The tracks number them from 0.
        device_tracks: the observations of those points.
    """

    def __init__(self, world: hp.World, problem: Problem, held: Flags, traced: bool = False) -> None:
        xp = world.xp
        self._world = world
        self.first: int = world.exscan(len(held))
        self.total: int = world.sum(len(held))
        image_order = _order_images(world, problem.cameras)
        image_count = len(image_order)
        position = xp.asarray(np.argsort(image_order).astype(np.uint32))

        # Each point's track comes together at its rendezvous rank, which also learns whose share the point is in.
        per_rank = max(-(-self.total // world.size), 1)
        rendezvous = (self.first + xp.arange(len(held))) // per_rank
        (sources,) = world.shuffle(rendezvous, xp.full(len(held), world.rank, np.uint32))
        image, point, pixel = map(xp.asarray, (problem.image, problem.point, problem.pixel))
        rendezvous = (point // per_rank).astype(np.uint32)
        if traced:  # an observation's number travels beside its pixel
            self._observation_runs = Runs(world, len(image))
            pixel = xp.concatenate([pixel, (self._observation_runs.first + xp.arange(len(image)))[:, None]], axis=1)
        image, point, pixel = world.shuffle(rendezvous, position[image], point, pixel)
        first_here = world.rank * per_rank
        order, starts = sort_by_key(world, (point - first_here).astype(np.uint32), len(sources))
        image = image[order]
        pixel = pixel.take(order, axis=0)
        lengths = xp.diff(starts)
        del rendezvous, point, order

        # That rank chooses the owner, and sends the track there.
        keys = xp.empty(len(sources), np.uint32)
        world.apply(_first_image, len(keys), keys, image, starts)
        work = 4 + lengths * (lengths + 7)  # the pairs in a track, and the rest
        owners = _owners(world, keys, work, image_count)
        (self._owners,) = world.shuffle(sources, owners)
        image, pixel = world.shuffle(xp.repeat(owners, lengths), image, pixel)
        keys, lengths, rows, sources = world.shuffle(owners, keys, lengths, first_here + xp.arange(len(keys)), sources)

        # The owner numbers its points by key, and its images in their order.
        self._order = sort_by_key(world, keys, image_count)[0]
        self._sources = sources[self._order]
        self._rows = rows[self._order]
        seen = xp.zeros(image_count, bool)
        seen[image] = True
        self.images: Indices = image_order[world.to_host(seen)]
        numbers = xp.empty(len(rows), np.uint32)
        numbers[self._order] = xp.arange(len(rows), dtype=np.uint32)
        image = (seen.cumsum() - 1).astype(np.uint32)[image]
        point = xp.repeat(numbers, lengths)

        # It sorts the observations by point, and then by image.
        order = sort_by_key(world, image, len(self.images))[0]
        by_point, starts = sort_by_key(world, point[order], len(rows))
        order = order[by_point]
        image = image[order]
        point = point[order]
        pixel = pixel.take(order, axis=0)
        if traced:
            self._observation_numbers = world.to_host(pixel[:, 2].astype(np.int64))
            pixel = xp.ascontiguousarray(pixel[:, :2])
        self.device_tracks = Tracks(starts, image, point, pixel, *sort_by_key(world, image, len(self.images)))

    @functools.cached_property
    def rows(self) -> Indices:
        """(p,), the number in the input of each point that this rank owns, on the host. Not collective."""
        return self._world.to_host(self._rows)

    @functools.cached_property
    def tracks(self) -> Tracks:
        """`device_tracks` on the host, where the final report reads them. Not collective."""
        return Tracks(*map(self._world.to_host, self.device_tracks))

    def to_owners(self, values: Array) -> Any:
        """From `values` (n, ...) for the input's share of points, to (p, ...) for `rows`, on the device. Collective."""
        return self._world.shuffle(self._owners, self._world.xp.asarray(values))[0].take(self._order, axis=0)

    def to_input(self, values: Array) -> Any:
        """The reverse of `to_owners`: from `values` (p, ...) on either device to (n, ...) on the host. Collective."""
        world = self._world
        rows, values = world.shuffle(self._sources, self._rows, world.xp.asarray(values))
        result = world.xp.empty_like(values)
        result[rows - self.first] = values
        return world.to_host(result)

    def observations_of(self, flags: Flags) -> Indices:
        """Which of the input's share of observations are flagged, by (m,) `flags` for those of `tracks`. Collective."""
        return np.asarray(self._observation_runs.send(self._observation_numbers[flags])[0])

    deal = to_owners  # the names of release 0.1.0
    collect = to_input
