"""From pixels to unit rays in their cameras' frames: the inverse of any camera model. Nothing here is collective."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

import hpcpar as hp
from hpcpar.solvers.bundle import observation
from hpcpar.solvers.bundle.cameras import Values
from hpcpar.solvers.bundle.lenses import EQUIRECTANGULAR, RADIAL_FIRST, THIN_PRISM
from hpcpar.solvers.bundle.projection import (
    ALL_KINDS,
    CX,
    CY,
    FISHEYE,
    FX,
    FY,
    KIND,
    LENS,
    MAX_WIDTH,
    Array,
    Loss,
    Vector,
)
from hpcpar.solvers.bundle.vectors import along, dot, plus, unit

_PIXEL_TOLERANCE = 1e-6
_LONGEST_STEP = 0.2
"""In radians."""
_MOST_STEPS = 30


def undistorted_ray(row: Array, pixel: Array) -> Vector:
    """In a kernel: the ray of a `pixel`, were there no distortion in the image's `row` of `Cameras.table`."""
    u = (pixel[0] - row[LENS + CX]) / row[LENS + FX]
    v = (pixel[1] - row[LENS + CY]) / row[LENS + FY]
    kind = row[KIND]
    if kind == EQUIRECTANGULAR:
        longitude, latitude = 2.0 * math.pi * (u - 0.5), math.pi * (v - 0.5)
        return math.cos(latitude) * math.sin(longitude), math.sin(latitude), math.cos(latitude) * math.cos(longitude)
    if kind in (FISHEYE, THIN_PRISM, RADIAL_FIRST):
        radius = math.sqrt(u * u + v * v)
        scale = math.sin(radius) / radius if radius > 0 else 0.0
        return scale * u, scale * v, math.cos(radius)
    return unit((u, v, 1.0))


@hp.kernel
def _unproject(n: int, rays: Array, pixels: Array, lens: Array, table: Array, has_lenses: bool | None) -> None:
    """By Newton's method on the projection. Where that has no inverse, the ray is NaN."""
    row = table[lens[n]]
    unused = hp.local_array((2, MAX_WIDTH), np.float64)
    ray = undistorted_ray(row, pixels[n])
    rays[n, 0] = rays[n, 1] = rays[n, 2] = math.nan
    for _ in range(_MOST_STEPS):
        r0, r1, g0, g1 = observation.reweighted(
            unused, 0, row, ray, pixels[n], Loss(0, 1.0, 1.0), has_lenses, None, ALL_KINDS
        )
        if r0 * r0 + r1 * r1 < _PIXEL_TOLERANCE * _PIXEL_TOLERANCE:
            rays[n, 0], rays[n, 1], rays[n, 2] = ray
            break
        a, b, c = dot(g0, g0), dot(g0, g1), dot(g1, g1)
        determinant = a * c - b * b
        step = plus((0.0, 0.0, 0.0), (b * r1 - c * r0) / determinant, g0, (b * r0 - a * r1) / determinant, g1)
        ray = unit(along(ray, min(1.0, _LONGEST_STEP / math.sqrt(dot(step, step))), step))


def unproject(world: hp.World, pixels: Array, lens: Array, lenses: Values, models: Sequence[str]) -> Array:
    """The (m, 3) rays, on the device, of (m, 2) `pixels`, each through its `lens` among `lenses` of these `models`."""
    xp = world.xp
    unmoved = np.append(np.eye(3), np.zeros(3))
    table = xp.asarray(np.hstack([np.tile(unmoved, (len(lenses), 1)), lenses]))
    rays = xp.empty((len(pixels), 3))
    given = xp.asarray(pixels, np.float64, "C"), xp.asarray(lens, np.int64), table, observation.needs_lenses(models)
    world.apply(_unproject, len(rays), rays, *given, cost=100)
    return rays


def pixels_per_radian(lenses: Values) -> Values:
    """For each of the `lenses`, at the center of the image."""
    is_panorama = lenses[:, KIND - LENS] == EQUIRECTANGULAR
    return np.where(is_panorama, lenses[:, FX] / (2 * np.pi), np.abs(lenses[:, [FX, FY]]).mean(axis=1))
