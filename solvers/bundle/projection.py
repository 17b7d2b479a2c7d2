"""One observation's residual and Jacobians, for kernels.

An image takes a point X to (x, y, z) = R X + t, then to (u, v) = (x, y) / z, distorts that, and scales it to pixels.
Its pose moves in its own frame: (x, y, z) gains omega x (x, y, z) + delta. So no rotation is special, zero included,
and a distant origin, as in map coordinates, does not couple omega and delta.

These functions run within kernels, and none is collective. `row` is an image's row of `Cameras.table`, `point` is X,
and `pixel` is the observation's (2,).
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

Array = Any
Vector = tuple[float, float, float]

# A row of the table of images holds R, t, the intrinsics and the kind of distortion. An image's parameters are omega,
# delta, and as many of the intrinsics as any image refines, so the rarest come last. FX moves both focal lengths.
T = 9
LENS = 12
KIND = 20
COLUMNS = 21
FX, K1, K2, FY, P1, P2, CX, CY = range(8)
RADIAL = 0.0
TANGENTIAL = 1.0
FISHEYE = 2.0
"""A fisheye's third and fourth coefficients stand in P1 and P2. `lenses` has the other kinds."""
POSE = 6
MAX_WIDTH = 23

LOSSES = ("l2", "huber", "cauchy")


class Kinds(NamedTuple):
    """For each kind of distortion: True if an image may have it, and else None, so that the compiler drops it.

    A loop over observations is vectorized only without the fisheye's arctangent.
    """

    tangential: bool | None
    fisheye: bool | None


ALL_KINDS = Kinds(True, True)


class Loss(NamedTuple):
    """One of `LOSSES`, by number; the residual in pixels at which it sets in; and the floor of `curvature`."""

    kind: int
    scale: float
    least_curvature: float = 1.0


def rho(square: float, loss: Loss) -> float:
    """The `loss` of a residual's `square`, as Ceres defines it."""
    bound = loss.scale * loss.scale
    if loss.kind == 2:
        return bound * math.log1p(square / bound)
    return 2.0 * loss.scale * math.sqrt(square) - bound if loss.kind == 1 and square > bound else square


def weight(square: float, loss: Loss) -> float:
    """sqrt(rho') at a residual's `square`: the weight of iteratively reweighted least squares (IRLS)."""
    bound = loss.scale * loss.scale
    if loss.kind == 2:
        return math.sqrt(bound / (bound + square))
    return math.sqrt(loss.scale / math.sqrt(square)) if loss.kind == 1 and square > bound else 1.0


def curvature(weighted_square: float, loss: Loss) -> float:
    """The loss's curvature along a residual, over that which IRLS gives it: 1 + 2 s rho'' / rho', for the square s.

    Beyond the `loss`'s scale that is 0 or less, so it is kept above the loss's floor. `weighted_square` is rho' s.
    """
    share = weighted_square / (loss.scale * loss.scale)
    exact = 1.0 - 2.0 * share if loss.kind == 2 else 0.0 if share > 1.0 else 1.0
    return max(exact, loss.least_curvature)


def to_camera_frame(row: Array, point: Vector) -> Vector:
    """R X + t: the point in the camera's frame."""
    x, y, z = point
    return (
        row[0] * x + row[1] * y + (row[2] * z + row[T]),
        row[3] * x + row[4] * y + (row[5] * z + row[T + 1]),
        row[6] * x + row[7] * y + (row[8] * z + row[T + 2]),
    )


def distort(row: Array, u: float, v: float, kinds: Kinds = ALL_KINDS) -> tuple[float, float, Vector, Vector]:
    """The distorted (u, v); their derivatives uu, uv and vv; and (s, a, r2).

    The radial part is s (1 + k1 a + k2 a^2 + ...): s = 1 and a = r^2, or for a fisheye s = theta / r and a = theta^2.
    """
    k1, k2 = row[LENS + K1], row[LENS + K2]
    p1, p2 = row[LENS + P1], row[LENS + P2]
    r2 = u * u + v * v
    is_fisheye = kinds.fisheye is not None and row[KIND] == FISHEYE
    if is_fisheye:
        near = r2 < 1e-8  # where the quotients would cancel, their series are exact to rounding
        s = 1.0 - r2 / 3.0 if near else math.atan(math.sqrt(r2)) / math.sqrt(r2)
        s_r2 = 0.4 * r2 - 1.0 / 3.0 if near else 0.5 * (1.0 / (1.0 + r2) - s) / r2
        a = s * s * r2
        series = 1.0 + a * (k1 + a * (k2 + a * (p1 + a * p2)))
        series_a = k1 + a * (2.0 * k2 + a * (3.0 * p1 + a * 4.0 * p2))
        radial = s * series
        slope = 2.0 * (s_r2 * series + s * s * series_a / (1.0 + r2))
    else:
        s = 1.0
        a = r2
        radial = 1.0 + r2 * (k1 + r2 * k2)
        slope = 2.0 * k1 + 4.0 * k2 * r2
    du, dv = radial * u, radial * v
    uu = radial + slope * u * u
    uv = slope * u * v
    vv = radial + slope * v * v
    if kinds.tangential is not None and not is_fisheye:  # a radial lens has zeros for P1 and P2
        du = du + 2.0 * p1 * u * v + p2 * (r2 + 2.0 * u * u)
        dv = dv + 2.0 * p2 * u * v + p1 * (r2 + 2.0 * v * v)
        uu = uu + 2.0 * p1 * v + 6.0 * p2 * u
        vv = vv + 2.0 * p2 * u + 6.0 * p1 * v
        uv += 2.0 * (p1 * u + p2 * v)
    return du, dv, (uu, uv, vv), (s, a, r2)


def reprojection_error(row: Array, du: float, dv: float, pixel: Array) -> tuple[float, float]:
    """The projection of the distorted (`du`, `dv`) minus the observation, in pixels."""
    return row[LENS + FX] * du + (row[LENS + CX] - pixel[0]), row[LENS + FY] * dv + (row[LENS + CY] - pixel[1])


def residual(row: Array, point: Vector, pixel: Array, kinds: Kinds = ALL_KINDS) -> tuple[float, float]:
    """The squared residual, and the depth. A point exactly in the camera's plane has no projection, and counts as 0."""
    x, y, z = to_camera_frame(row, point)
    if z == 0:
        return 0.0, z
    du, dv, _, _ = distort(row, x * (1.0 / z), y * (1.0 / z), kinds)
    r0, r1 = reprojection_error(row, du, dv, pixel)
    return r0 * r0 + r1 * r1, z


def pose_jacobian(out: Array, at: Vector, g: Vector) -> None:
    """Set `out`, (6,), to the derivatives by omega and delta, from `g`, those by (x, y, z) = `at`."""
    out[0] = at[1] * g[2] - at[2] * g[1]
    out[1] = at[2] * g[0] - at[0] * g[2]
    out[2] = at[0] * g[1] - at[1] * g[0]
    out[3], out[4], out[5] = g


def rotate_to_world(row: Array, g: Vector) -> Vector:
    """R' g: a vector `g` in the world's frame. So the derivatives by (x, y, z) become those by X."""
    return (
        g[0] * row[0] + g[1] * row[3] + g[2] * row[6],
        g[0] * row[1] + g[1] * row[4] + g[2] * row[7],
        g[0] * row[2] + g[1] * row[5] + g[2] * row[8],
    )


def linearize(
    jacobian: Array, width: int, row: Array, point: Vector, pixel: Array, loss: Loss, kinds: Kinds = ALL_KINDS
) -> tuple[float, float, Vector, Vector]:
    """The residual's two components, weighted for the `loss`, and the derivatives of each by the point.

    Their derivatives by the image's first `width` parameters go into `jacobian`, (2, MAX_WIDTH).
    """
    at = to_camera_frame(row, point)
    per_z = 1.0 / at[2] if at[2] != 0 else 0.0
    u, v = at[0] * per_z, at[1] * per_z
    du, dv, (uu, uv, vv), (s, a, r2) = distort(row, u, v, kinds)
    r0, r1 = reprojection_error(row, du, dv, pixel)
    w = weight(r0 * r0 + r1 * r1, loss) if at[2] != 0 else 0.0
    fx, fy = w * row[LENS + FX], w * row[LENS + FY]
    gx, gy = fx * per_z, fy * per_z
    g0 = gx * uu, gx * uv, -gx * (uu * u + uv * v)
    g1 = gy * uv, gy * vv, -gy * (uv * u + vv * v)
    first, second = jacobian[0], jacobian[1]
    pose_jacobian(first, at, g0)
    pose_jacobian(second, at, g1)
    k0, k1 = fx * u * (s * a), fy * v * (s * a)
    first[POSE + FX], first[POSE + K1], first[POSE + K2] = w * du, k0, k0 * a
    second[POSE + FX], second[POSE + K1], second[POSE + K2] = w * dv, k1, k1 * a
    if width > POSE + FY:
        fisheye = kinds.fisheye is not None and row[KIND] == FISHEYE
        first[POSE + FY], second[POSE + FY] = 0.0, w * dv
        first[POSE + P1] = k0 * a * a if fisheye else 2.0 * fx * u * v
        second[POSE + P1] = k1 * a * a if fisheye else fy * (r2 + 2.0 * v * v)
        first[POSE + P2] = k0 * a * a * a if fisheye else fx * (r2 + 2.0 * u * u)
        second[POSE + P2] = k1 * a * a * a if fisheye else 2.0 * fy * u * v
        first[POSE + CX], second[POSE + CX] = w, 0.0
        first[POSE + CY], second[POSE + CY] = 0.0, w
    return w * r0, w * r1, rotate_to_world(row, g0), rotate_to_world(row, g1)
