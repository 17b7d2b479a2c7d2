"""The kernels of a Levenberg-Marquardt step, in which each point is eliminated by the Schur complement.

For one point, let r be its residuals, and C and P their derivatives by the images and by the point. With the damped
P'P = L L', put Z = P L^-T and h = Z'r. Its share of the reduced system S x = b, and its own step, are

    S = C'(I - Z Z')C        b = -C'(r - Z h)        step = -L^-T (h + Z'C x)

No Jacobian is stored: computing one again is as quick as fetching it, and takes no memory. Each kernel writes only its
own point's or image's results, so threads need no atomics, and do not change a bit. None is collective.

The kernels share their arguments. `p` is one of a rank's points, and `i` one of its images. `factors` is (points,
FACTOR), `y` is (points, 3), and `x`, `b` and `added` are (images, width). `held` flags the points that are constant.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

import hpcpar as hp
from hpcpar.solvers.bundle import observation
from hpcpar.solvers.bundle.observation import Scene as Scene
from hpcpar.solvers.bundle.projection import MAX_WIDTH, Array, Vector, rho
from hpcpar.solvers.bundle.vectors import Matrix, along, dot, plus, vector_at

# A point's factor: the lower triangle of L^-1 by rows, h, and the damping that was added to P'P.
H = 6
DAMPING = 9
FACTOR = 12

Width = tuple[int, ...]
"""As long as an image has parameters. A tuple's length is known to the compiler, which unrolls the loops over it."""

AXIAL_SHARE = 1e-4
"""Of the damping of an image's two sideways motions, which is added to that of its motion along its axis.

The derivative by that motion vanishes at the principal point, and where a strong distortion folds back. With its own
diagonal alone, no damping would then shorten the step of an image that sees few points.
"""


class Tracks(NamedTuple):
    """A rank's observations, sorted by point and then by image.

    Attributes:
        starts: (points + 1,), where each point's track begins.
        image, point: (m,), in the rank's own numbering.
        pixel: (m, 2).
        by_image: (m,), the observations in the order of their images.
        image_starts: (images + 1,), where each image's begin in `by_image`.
    """

    starts: Array
    image: Array
    point: Array
    pixel: Array
    by_image: Array
    image_starts: Array


def _point(p: int, scene: Scene) -> Vector:
    return scene.points[p, 0], scene.points[p, 1], scene.points[p, 2]


def _whiten(f: Array, g: Vector) -> Vector:
    """L^-1 g."""
    return f[0] * g[0], f[1] * g[0] + f[2] * g[1], f[3] * g[0] + f[4] * g[1] + f[5] * g[2]


def _linearize(
    c: Array, n: int, point: Vector, tracks: Tracks, scene: Scene, width: Width
) -> tuple[float, float, Vector, Vector]:
    return observation.linearize(c, len(width), scene.images[tracks.image[n]], point, tracks.pixel[n], scene)


def _jacobian_times(c: Array, x: Array, width: Width) -> tuple[float, float]:
    first = second = 0.0
    for k in range(len(width)):
        first = c[0, k] * x[k] + first
        second = c[1, k] * x[k] + second
    return first, second


@hp.kernel(fma=True)
def evaluate_cost(p: int, costs: Array, squares: Array, tracks: Tracks, scene: Scene) -> None:
    """Each point's cost. If `squares` is not empty, also each squared residual, as `Solver.squares` has them."""
    point = _point(p, scene)
    total = 0.0
    for n in range(tracks.starts[p], tracks.starts[p + 1]):
        square, depth = observation.residual(scene.images[tracks.image[n]], point, tracks.pixel[n], scene)
        total += rho(square, scene.loss)
        if len(squares):
            squares[n] = math.nan if depth == 0 else math.copysign(square, depth)
    costs[p] = 0.5 * total


def _normal_equations(p: int, tracks: Tracks, scene: Scene) -> tuple[Matrix, Vector]:
    """P'P and P'r."""
    c = hp.local_array((2, MAX_WIDTH), np.float64)
    point = _point(p, scene)
    g = v0 = v1 = v2 = (0.0, 0.0, 0.0)
    for n in range(tracks.starts[p], tracks.starts[p + 1]):
        r0, r1, a, b = _linearize(c, n, point, tracks, scene, (0,))
        g = plus(g, r0, a, r1, b)
        v0 = plus(v0, a[0], a, b[0], b)
        v1 = plus(v1, a[1], a, b[1], b)
        v2 = plus(v2, a[2], a, b[2], b)
    return (v0, v1, v2), g


def _factor(f: Array, is_held: bool, normal: Matrix, g: Vector, damping: float) -> None:
    v0, v1, v2 = normal
    least = 1e-6 * (v0[0] + v1[1] + v2[2])  # a ray along an axis leaves nothing there to scale the damping by
    is_free = (not is_held) & (least > 1e-290)
    d0, d1, d2 = damping * max(v0[0], least), damping * max(v1[1], least), damping * max(v2[2], least)
    i0 = hp.select(is_free, 1.0 / math.sqrt(v0[0] + d0), 0.0)
    l10, l20 = v0[1] * i0, v0[2] * i0
    i1 = hp.select(is_free, 1.0 / math.sqrt(v1[1] + d1 - l10 * l10), 0.0)
    l21 = (v1[2] - l20 * l10) * i1
    i2 = hp.select(is_free, 1.0 / math.sqrt(v2[2] + d2 - l20 * l20 - l21 * l21), 0.0)
    f[0], f[1], f[2] = i0, -l10 * i0 * i1, i1
    f[3], f[4], f[5] = (l21 * l10 * i1 - l20) * i0 * i2, -l21 * i1 * i2, i2
    f[H], f[H + 1], f[H + 2] = _whiten(f, g)
    f[DAMPING], f[DAMPING + 1], f[DAMPING + 2] = d0, d1, d2


@hp.kernel(fma=True)
def eliminate(p: int, factors: Array, held: Array, tracks: Tracks, scene: Scene, damping: float) -> None:
    """Each point's inverse Cholesky factor. That of a point that is held, or that nothing sees, is zero."""
    normal, g = _normal_equations(p, tracks, scene)
    _factor(factors[p], held[p], normal, g, damping)


@hp.kernel(fma=True)
def eliminate_control(
    k: int, factors: Array, points: Array, terms: Array, held: Array, tracks: Tracks, scene: Scene, damping: float
) -> None:
    """As `eliminate`, for the `k`-th of `points`, whose prior has its Hessian and gradient in its row of `terms`."""
    p = points[k]
    (v0, v1, v2), g = _normal_equations(p, tracks, scene)
    term = terms[k]
    normal = along(v0, 1.0, vector_at(term, 0)), along(v1, 1.0, vector_at(term, 3)), along(v2, 1.0, vector_at(term, 6))
    _factor(factors[p], held[p], normal, along(g, 1.0, vector_at(term, 9)), damping)


def _add_product(block: Array, left: Array, m: tuple[float, float, float, float], right: Array, width: Width) -> None:
    """block += left' m right, for a 2 x 2 matrix m."""
    for row in range(len(width)):
        first = left[0, row] * m[0] + left[1, row] * m[2]
        second = left[0, row] * m[1] + left[1, row] * m[3]
        for k in range(len(width)):
            block[row, k] = first * right[0, k] + (second * right[1, k] + block[row, k])


def _binary_search(columns: Array, low: int, count: int, column: int) -> int:
    while count > 1:
        half = count >> 1
        low += half if columns[low + half] <= column else 0
        count -= half
    return low


@hp.kernel(fma=True)
def form_reduced_system(
    i: int,
    blocks: Array,
    b: Array,
    added: Array,
    starts: Array,
    columns: Array,
    factors: Array,
    tracks: Tracks,
    scene: Scene,
    damping: float,
    width: Width,
) -> None:
    """An image's row of b and of the upper triangle of S, and the damping `added` to its diagonal.

    `blocks`, (entries, width, width), has the CSR pattern `starts` and `columns`.
    A row whose pattern has only the diagonal block gets only that.
    """
    c = hp.local_array((2, MAX_WIDTH), np.float64)
    c_other = hp.local_array((2, MAX_WIDTH), np.float64)
    first = starts[i]
    count = starts[i + 1] - starts[i]
    for row in range(len(width)):
        b[i, row] = added[i, row] = 0.0
    for block in range(first, first + count):
        for row in range(len(width)):
            for k in range(len(width)):
                blocks[block, row, k] = 0.0
    for at in range(tracks.image_starts[i], tracks.image_starts[i + 1]):
        n: Array = np.int64(tracks.by_image[at])
        p = tracks.point[n]
        point = _point(p, scene)
        f = factors[p]
        r0, r1, g0, g1 = _linearize(c, n, point, tracks, scene, width)
        z0, z1 = _whiten(f, g0), _whiten(f, g1)
        r0 = r0 - dot(z0, vector_at(f, H))
        r1 = r1 - dot(z1, vector_at(f, H))
        off_diagonal = -dot(z0, z1)
        for k in range(len(width)):
            b[i, k] -= c[0, k] * r0 + c[1, k] * r1
            added[i, k] += c[0, k] * c[0, k] + c[1, k] * c[1, k]
        _add_product(blocks[first], c, (1.0 - dot(z0, z0), off_diagonal, off_diagonal, 1.0 - dot(z1, z1)), c, width)

        other = n
        end = tracks.starts[p + 1]
        while other > tracks.starts[p] and tracks.image[other - 1] == i:  # an image can see a point twice
            other -= 1
        while other < end and (count > 1 or tracks.image[other] == i):
            if other != n:
                _, _, g0, g1 = _linearize(c_other, other, point, tracks, scene, width)
                y0, y1 = _whiten(f, g0), _whiten(f, g1)
                m = -dot(z0, y0), -dot(z0, y1), -dot(z1, y0), -dot(z1, y1)
                _add_product(blocks[_binary_search(columns, first, count, tracks.image[other])], c, m, c_other, width)
            other += 1
    added[i, 5] += AXIAL_SHARE * (added[i, 3] + added[i, 4])
    for k in range(len(width)):
        added[i, k] *= damping
        blocks[first, k, k] += added[i, k]


@hp.kernel(fma=True)
def to_points(p: int, y: Array, x: Array, factors: Array, tracks: Tracks, scene: Scene, width: Width) -> None:
    """y = Z'C x."""
    c = hp.local_array((2, MAX_WIDTH), np.float64)
    point = _point(p, scene)
    total = (0.0, 0.0, 0.0)
    for n in range(tracks.starts[p], tracks.starts[p + 1]):
        _, _, g0, g1 = _linearize(c, n, point, tracks, scene, width)
        first, second = _jacobian_times(c, x[tracks.image[n]], width)
        total = plus(total, first, g0, second, g1)
    y[p, 0], y[p, 1], y[p, 2] = _whiten(factors[p], total)


@hp.kernel(fma=True)
def to_images(
    i: int, out: Array, y: Array, x: Array, added: Array, factors: Array, tracks: Tracks, scene: Scene, width: Width
) -> None:
    """`out` = S x without forming S, as C'(C x - Z y) and the damping."""
    c = hp.local_array((2, MAX_WIDTH), np.float64)
    for k in range(len(width)):
        out[i, k] = added[i, k] * x[i, k]
    for at in range(tracks.image_starts[i], tracks.image_starts[i + 1]):
        n = tracks.by_image[at]
        p = tracks.point[n]
        _, _, g0, g1 = _linearize(c, n, _point(p, scene), tracks, scene, width)
        first, second = _jacobian_times(c, x[i], width)
        first -= dot(_whiten(factors[p], g0), vector_at(y[p], 0))
        second -= dot(_whiten(factors[p], g1), vector_at(y[p], 0))
        for k in range(len(width)):
            out[i, k] += c[0, k] * first + c[1, k] * second


@hp.kernel(fma=True)
def back_substitute(p: int, moved: Array, gains: Array, points: Array, y: Array, factors: Array) -> None:
    """Each of the `points`, `moved` by its step; and in `gains`, its part of the predicted decrease of the cost."""
    f = factors[p]
    h = vector_at(f, H)
    a, b, c = h[0] + y[p, 0], h[1] + y[p, 1], h[2] + y[p, 2]
    dx = f[0] * a + f[1] * b + f[3] * c
    dy = f[2] * b + f[4] * c
    dz = f[5] * c
    moved[p, 0], moved[p, 1], moved[p, 2] = points[p, 0] - dx, points[p, 1] - dy, points[p, 2] - dz
    gains[p] = 0.5 * (dot(h, h) + dot(vector_at(f, DAMPING), (dx * dx, dy * dy, dz * dz)))
