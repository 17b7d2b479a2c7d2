"""Triangulate again each point that lies in or near the plane of a camera that sees it.

Projection divides by the depth, so the cost has a pole in the plane through a camera's center that is parallel to its
image. No linear model holds there, and no step crosses it. The distance from a ray has no such pole. With the cameras'
centers c and the unit rays d of a point's observations, the point nearest to all the rays solves

    sum (I - d d') (X - c) + e (X - G) = 0

The guess G, with a small weight e, settles what parallel rays leave open. The rays neglect distortion.
"""

from __future__ import annotations

import math

import hpcpar as hp
from hpcpar.solvers.bundle.observation import residual
from hpcpar.solvers.bundle.projection import Array, T, Vector, rho, rotate_to_world, to_camera_frame
from hpcpar.solvers.bundle.rays import undistorted_ray
from hpcpar.solvers.bundle.schur import Scene, Tracks, _point
from hpcpar.solvers.bundle.vectors import along, dot, plus, solved

_LEAST_SLOPE = 0.1
"""Depth over distance from the axis. Below it, a point is within 6 degrees of the plane."""
_ROUNDING = 1e-12
"""Of a camera's distance from the origin. A lesser depth cannot be told from zero."""
_GUESS_WEIGHT = 1e-4


def _rounding(row: Array) -> float:
    return _ROUNDING * float(abs(row[T]) + abs(row[T + 1]) + abs(row[T + 2]))


def _is_near_plane(row: Array, point: Vector) -> bool:
    x, y, z = to_camera_frame(row, point)
    return abs(z) <= _rounding(row) or z * z < _LEAST_SLOPE * _LEAST_SLOPE * (x * x + y * y)


def _ray(row: Array, pixel: Array) -> Vector:
    """The unit vector toward what a pixel shows, in the world's frame."""
    return rotate_to_world(row, undistorted_ray(row, pixel))


def _guess(row: Array, point: Vector, pixel: Array) -> Vector:
    """On the pixel's ray, as far from the camera as the point is; or at a distance of 1, if it is at the center."""
    inside = to_camera_frame(row, point)
    distance = math.sqrt(dot(inside, inside))
    return plus(
        point, -1.0, rotate_to_world(row, inside), distance if distance > _rounding(row) else 1.0, _ray(row, pixel)
    )


def _nearest_to_rays(p: int, guess: Vector, tracks: Tracks, scene: Scene) -> Vector:
    """The module's equation, as A (X - G) = b."""
    a0 = (_GUESS_WEIGHT, 0.0, 0.0)
    a1 = (0.0, _GUESS_WEIGHT, 0.0)
    a2 = (0.0, 0.0, _GUESS_WEIGHT)
    b = (0.0, 0.0, 0.0)
    for n in range(tracks.starts[p], tracks.starts[p + 1]):
        row = scene.images[tracks.image[n]]
        ray = _ray(row, tracks.pixel[n])
        from_center = rotate_to_world(row, to_camera_frame(row, guess))
        a0 = plus(a0, 1.0, (1.0, 0.0, 0.0), -ray[0], ray)
        a1 = plus(a1, 1.0, (0.0, 1.0, 0.0), -ray[1], ray)
        a2 = plus(a2, 1.0, (0.0, 0.0, 1.0), -ray[2], ray)
        b = plus(b, -1.0, from_center, dot(ray, from_center), ray)
    return along(guess, 1.0, solved((a0, a1, a2), b))


def _track_loss(p: int, point: Vector, tracks: Tracks, scene: Scene) -> float:
    """Of a track, were its point there. It is infinite in a camera's plane."""
    total = 0.0
    for n in range(tracks.starts[p], tracks.starts[p + 1]):
        row = scene.images[tracks.image[n]]
        square, depth = residual(row, point, tracks.pixel[n], scene)
        total += rho(square, scene.loss) if abs(depth) > _rounding(row) else math.inf
    return total


@hp.kernel
def flag_near_plane(p: int, flags: Array, held: Array, tracks: Tracks, scene: Scene) -> None:
    """Set `flags[p]` to 1 if `retriangulate` would try to move the point, and else to 0. Not collective.

    Most problems have no such point, and this compiles several times as soon.
    """
    is_near = False
    for n in range(tracks.starts[p], tracks.starts[p + 1]):
        is_near |= _is_near_plane(scene.images[tracks.image[n]], _point(p, scene))
    flags[p] = 1.0 if is_near and not held[p] else 0.0


@hp.kernel
def retriangulate(p: int, points: Array, moved: Array, held: Array, tracks: Tracks, scene: Scene) -> None:
    """Set `points[p]`, of (points, 3), to the new estimate, and `moved[p]` to 1 if that differs from the `scene`'s.

    A new one is taken only if it halves the point's cost, and never if the point is `held`. Not collective.
    """
    point = _point(p, scene)
    moved[p] = 0.0
    for n in range(tracks.starts[p], tracks.starts[p + 1]):
        row = scene.images[tracks.image[n]]
        if not held[p] and _is_near_plane(row, point):
            found = _nearest_to_rays(p, _guess(row, point, tracks.pixel[n]), tracks, scene)
            if _track_loss(p, found, tracks, scene) < 0.5 * _track_loss(p, point, tracks, scene):
                point = found
                moved[p] = 1.0
            break
    points[p, 0], points[p, 1], points[p, 2] = point
