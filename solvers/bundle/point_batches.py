"""`schur.eliminate` and `schur.to_points`, with a CPU's vector lanes across observations. Nothing here is collective.

A track is too short to fill a vector. So a thread takes a group of points, and goes through all their observations in
batches. A batch's arrays have the observation, or lane, as their last axis, and the compiler vectorizes the loops over
that. The terms are then added to their points in the order of the tracks, so the width of a vector changes no bit.

A GPU's threads are its lanes, so there each point has a thread. The arguments are as in `schur`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

import hpcpar as hp
from hpcpar.solvers.bundle import observation, schur, segments
from hpcpar.solvers.bundle.projection import MAX_WIDTH, Array
from hpcpar.solvers.bundle.schur import FACTOR, Scene, Tracks, Width, _factor, _jacobian_times, _whiten
from hpcpar.solvers.bundle.vectors import vector_at

_GROUP = 120
"""Points. With a power of two, the rows of a group's arrays would compete for the same sets of the cache."""
_BATCH = 32
_NANOSECONDS = 50
"""For a point, roughly."""


def _gather(point: Array, pixel: Array, first: int, count: int, tracks: Tracks, scene: Scene) -> None:
    """Into lanes, the points and the pixels of `count` observations from the `first`."""
    for lane in range(count):
        n = np.uint64(first + lane)  # an unsigned index is not checked for a sign
        p = tracks.point[n]
        point[0, lane], point[1, lane], point[2, lane] = scene.points[p, 0], scene.points[p, 1], scene.points[p, 2]
        pixel[0, lane], pixel[1, lane] = tracks.pixel[n, 0], tracks.pixel[n, 1]


@hp.kernel(fma=True)
def eliminate_group(group: int, factors: Array, held: Array, tracks: Tracks, scene: Scene, damping: float) -> None:
    """As `schur.eliminate`, for a `group` of points. Its sums are the upper triangle of P'P by rows, and then P'r."""
    c = hp.local_array((2, MAX_WIDTH), np.float64)
    point = hp.local_array((3, _BATCH), np.float64)
    pixel = hp.local_array((2, _BATCH), np.float64)
    terms = hp.local_array((9, _BATCH), np.float64)
    sums = hp.local_array((9, _GROUP), np.float64)
    f = hp.local_array((FACTOR, _GROUP), np.float64)
    low = group * _GROUP
    size = min(len(factors) - low, _GROUP)
    for k in range(9):
        for member in range(_GROUP):
            sums[k, member] = 0.0

    first, end = tracks.starts[low], tracks.starts[low + size]
    while first < end:
        count = min(end - first, _BATCH)
        _gather(point, pixel, first, count, tracks, scene)
        for lane in range(count):
            row = scene.images[tracks.image[np.uint64(first + lane)]]
            r0, r1, a, b = observation.linearize(c, 1, row, vector_at(point[:, lane], 0), pixel[:, lane], scene)
            for k in range(3):
                terms[k, lane] = a[0] * a[k] + b[0] * b[k]
                terms[6 + k, lane] = r0 * a[k] + r1 * b[k]
            terms[3, lane] = a[1] * a[1] + b[1] * b[1]
            terms[4, lane] = a[1] * a[2] + b[1] * b[2]
            terms[5, lane] = a[2] * a[2] + b[2] * b[2]
        for lane in range(count):
            its_point = np.uint64(tracks.point[np.uint64(first + lane)] - low)
            for k in range(9):
                sums[k, its_point] += terms[k, lane]
        first += count

    for member in range(size):
        s = sums[:, member]
        normal = (s[0], s[1], s[2]), (s[1], s[3], s[4]), (s[2], s[4], s[5])
        _factor(f[:, member], held[np.uint64(low + member)], normal, vector_at(s, 6), damping)
    for member in range(size):
        for k in range(FACTOR):
            factors[np.uint64(low + member), k] = f[k, member]


@hp.kernel(fma=True)
def to_group(group: int, y: Array, x: Array, factors: Array, tracks: Tracks, scene: Scene, width: Width) -> None:
    """As `schur.to_points`, for a `group` of points. Its sums are P'C x."""
    c = hp.local_array((2, MAX_WIDTH), np.float64)
    point = hp.local_array((3, _BATCH), np.float64)
    pixel = hp.local_array((2, _BATCH), np.float64)
    terms = hp.local_array((3, _BATCH), np.float64)
    sums = hp.local_array((3, _GROUP), np.float64)
    low = group * _GROUP
    size = min(len(factors) - low, _GROUP)
    for k in range(3):
        for member in range(_GROUP):
            sums[k, member] = 0.0

    first, end = tracks.starts[low], tracks.starts[low + size]
    while first < end:
        count = min(end - first, _BATCH)
        _gather(point, pixel, first, count, tracks, scene)
        for lane in range(count):
            i = tracks.image[np.uint64(first + lane)]
            at = vector_at(point[:, lane], 0)
            _, _, a, b = observation.linearize(c, len(width), scene.images[i], at, pixel[:, lane], scene)
            change0, change1 = _jacobian_times(c, x[i], width)
            for k in range(3):
                terms[k, lane] = change0 * a[k] + change1 * b[k]
        for lane in range(count):
            its_point = np.uint64(tracks.point[np.uint64(first + lane)] - low)
            for k in range(3):
                sums[k, its_point] += terms[k, lane]
        first += count

    for member in range(size):
        p = np.uint64(low + member)
        y[p, 0], y[p, 1], y[p, 2] = _whiten(factors[p], vector_at(sums[:, member], 0))


def eliminate(world: hp.World, factors: Array, held: Array, tracks: Tracks, scene: Scene, damping: float) -> None:
    """Set the `factors`, as suits the `world`'s device; with `held`, `tracks`, `scene`, `damping`. Not collective."""
    _apply(world, schur.eliminate, eliminate_group, factors, held, tracks, scene, damping)


def to_points(world: hp.World, y: Array, x: Array, factors: Array, tracks: Tracks, scene: Scene, width: Width) -> None:
    """Set `y` from `x`, as suits the `world`'s device; with `factors`, `tracks`, `scene`, `width`. Not collective."""
    _apply(world, schur.to_points, to_group, y, x, factors, tracks, scene, width)


def _apply(world: hp.World, of_point: Any, of_group: Any, out: Array, *args: Any) -> None:
    if segments.is_fine_grained(world):
        world.apply(of_point, len(out), out, *args)
    else:
        world.apply(of_group, -(-len(out) // _GROUP), out, *args, cost=_NANOSECONDS * _GROUP)
