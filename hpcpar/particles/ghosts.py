"""Fetch copies of the points that lie near a rank's own.

A point whose ball reaches the bounds of another rank's points, or a periodic image of any rank's, sends that ball
there. So the cost follows the surface of a rank's part, and one large radius enlarges nothing but its own ball.
"""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcpar.device.base import Array
from hpcpar.io.box import Box
from hpcpar.io.errors import InputError
from hpcpar.particles.tree import Tree, extent_of, runs

if TYPE_CHECKING:
    from hpcpar.particles.particles import Particles

_MOST_IMAGES = 100_000


class Ghosts(NamedTuple):
    """Copies of points, moved by `images` periods of the box. `served` is by owned point: see `Particles.ghosts`."""

    positions: Array
    ids: Array
    arrays: dict[str, Array]
    owners: Array
    images: Array
    served: Array


def _spans(particles: Particles, bounds: NDArray[np.float64]) -> NDArray[np.float64]:
    """How many periods all points span along each edge. `bounds` are those of the ranks that have any."""
    world, box = particles.world, particles.box
    if not len(bounds):
        return np.zeros(3)
    if box.is_upright:
        return np.asarray(np.ptp(bounds, axis=(0, 1)) / box.vectors.diagonal())
    lo, hi = extent_of(world.xp.stack(tuple(box.fraction(particles.positions, axis) for axis in range(3)), axis=1))
    return np.asarray(world.max(hi) - world.min(lo))


def _images(box: Box, spans: NDArray[np.float64], radius: float) -> NDArray[np.int64]:
    """The periodic shifts that can bring a point within `radius` of another."""
    reach = spans + radius * np.linalg.norm(np.linalg.inv(box.vectors), axis=0)
    most = [
        math.floor(min(r + 1e-9, _MOST_IMAGES)) if wraps else 0 for r, wraps in zip(reach, box.periodic, strict=True)
    ]
    if math.prod(2 * m + 1 for m in most) > _MOST_IMAGES:
        raise InputError(f"ghosts within {radius:g} would come from more than {_MOST_IMAGES:,} images of the {box}")
    return np.array(list(itertools.product(*(range(-m, m + 1) for m in most))))


def _shifts(box: Box, images: NDArray[np.int64]) -> NDArray[np.float64]:
    return np.asarray(sum(images[:, [axis]] * box.vectors[axis] for axis in range(3)))


def fetch(particles: Particles, radii: Array, limit: int | None, shifted: bool) -> Ghosts:
    """See `Particles.ghosts`."""
    world, box, positions, xp = particles.world, particles.box, particles.positions, particles.world.xp
    bounds = np.array(world.comm.allgather(extent_of(positions)))
    holders, largest = np.flatnonzero(np.isfinite(bounds[:, 0, 0])), world.max(radii.max() if len(radii) else 0.0)
    images = _images(box, _spans(particles, bounds[holders]), largest)
    shifts = _shifts(box, images)
    rounding = 2.0**-49 * (np.abs(bounds[holders]).max(initial=0) + np.abs(shifts).max())

    # The images of ranks that come near this one; the points near those, which alone can ask or be asked for;
    # and the balls that reach each image.
    ranks, numbers = np.repeat(holders, len(images)), np.tile(np.arange(len(images)), len(holders))
    boxes, farthest = bounds[ranks] + shifts[numbers, None], largest + 4 * rounding
    gaps = np.maximum(boxes[:, 0] - bounds[world.rank, 1], bounds[world.rank, 0] - boxes[:, 1]).max(axis=1)
    near = (gaps <= farthest) & ((ranks != world.rank) | (shifted & images[numbers].any(axis=1)))
    others = Tree(world, boxes[near, 0], upper=boxes[near, 1], leaf=2)
    border = xp.flatnonzero(others._count(positions, xp.full(len(positions), farthest), 0))
    offsets, reached = others.within(positions.take(border, axis=0), radii[border] + 2 * rounding)
    askers, numbers = border[runs(xp, xp.diff(offsets))], xp.asarray(numbers[near])[reached]
    centers = positions.take(askers, axis=0) - xp.asarray(shifts).take(numbers, axis=0)
    groups = world.rank * len(images) + (numbers if shifted else 0 * numbers)
    centers, balls, groups, askers = world.shuffle(
        xp.asarray(ranks[near])[reached], centers, radii[askers] + rounding, groups, askers
    )

    served, tree = xp.ones(len(positions), bool), Tree(world, positions.take(border, axis=0))
    if limit is not None:
        refused = tree._count(centers, balls, limit) > limit
        served[world.shuffle(groups[refused] // len(images), askers[refused])[0]] = False
        centers, balls, groups = centers[~refused], balls[~refused], groups[~refused]
    items, groups = _answer(particles, tree, centers, balls, groups)
    items = border[items]
    columns = (positions, particles.ids, *particles.arrays.values())
    copies, ids, *arrays, owners, numbers = world.shuffle(
        groups // len(images),
        *(column.take(items, axis=0) for column in columns),
        xp.full(len(items), world.rank, np.int64),
        groups % len(images) if shifted else 0 * groups + len(images) // 2,
    )
    copies += xp.asarray(shifts).take(numbers, axis=0)
    attached = dict(zip(particles.arrays, arrays, strict=True))
    return Ghosts(copies, ids, attached, owners, xp.asarray(images).take(numbers, axis=0), served)


def _answer(particles: Particles, tree: Tree, centers: Array, radii: Array, groups: Array) -> tuple[Array, Array]:
    """The owned points in the union of each group's balls, and that group."""
    xp = particles.world.xp
    found: list[Any] = [(groups[:0], groups[:0])]
    for group in particles.world.to_host(xp.unique(groups)).tolist():
        items = tree._union(centers[groups == group], radii[groups == group])
        found.append((items, xp.full(len(items), group, np.int64)))
    items, groups = map(xp.concatenate, zip(*found, strict=True))
    return items, groups
