"""One observation's residual and Jacobians under whichever cost a scene has, for kernels. Nothing here is collective.

The compiler drops the branches that an argument of None rules out, so a problem pays only for the costs that it has.
The arguments are as in `projection`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from hpcpar.solvers.bundle import bearings, lenses, projection
from hpcpar.solvers.bundle.cameras import MODELS
from hpcpar.solvers.bundle.projection import (
    ALL_KINDS,
    FISHEYE,
    KIND,
    MAX_WIDTH,
    POSE,
    TANGENTIAL,
    Array,
    Kinds,
    Loss,
    Vector,
)
from hpcpar.solvers.bundle.vectors import plus

Linearized = tuple[float, float, Vector, Vector]


class Scene(NamedTuple):
    """An estimate, for kernels.

    Attributes:
        images: a rank's rows of `Cameras.table`.
        points: its (points, 3).
        loss: of the residuals.
        has_lenses: True if any image has one of the kinds of `lenses`, and else None.
        has_bearings: True for the cost of `bearings`, and else None.
        kinds: those of `projection` that the images have.
        is_robust: None if the loss is `l2`.
    """

    images: Array
    points: Array
    loss: Loss
    has_lenses: bool | None = None
    has_bearings: bool | None = None
    kinds: Kinds = ALL_KINDS
    is_robust: bool | None = True


def needs_lenses(models: Sequence[str]) -> bool | None:
    """`Scene.has_lenses`, for cameras with these `models`."""
    return any(MODELS[model][0] > FISHEYE for model in set(models)) or None


def kinds_of(models: Sequence[str]) -> Kinds:
    """`Scene.kinds`, for cameras with these `models`."""
    found = {MODELS[model][0] for model in set(models)}
    return Kinds(TANGENTIAL in found or None, FISHEYE in found or None)


def _residual(
    row: Array, point: Vector, pixel: Array, has_lenses: bool | None, has_bearings: bool | None, kinds: Kinds
) -> tuple[float, float]:
    if has_bearings is not None:
        return bearings.residual(row, point, pixel)
    if has_lenses is not None:  # noqa: SIM102 (the compiler drops only a test that stands alone)
        if row[KIND] > FISHEYE:
            return lenses.residual(row, point, pixel)
    return projection.residual(row, point, pixel, kinds)


def residual(row: Array, point: Vector, pixel: Array, scene: Scene) -> tuple[float, float]:
    """As `projection.residual`, for the `scene`'s cost."""
    return _residual(row, point, pixel, scene.has_lenses, scene.has_bearings, scene.kinds)


def reweighted(
    jacobian: Array,
    width: int,
    row: Array,
    point: Vector,
    pixel: Array,
    loss: Loss,
    has_lenses: bool | None,
    has_bearings: bool | None,
    kinds: Kinds,
) -> Linearized:
    """As `projection.linearize`, for the cost that `has_lenses`, `has_bearings` and `kinds` choose."""
    if has_bearings is not None:
        return bearings.linearize(jacobian, row, point, pixel, loss)
    if has_lenses is not None:
        for k in range(POSE, width):
            jacobian[0, k] = jacobian[1, k] = 0.0
        if row[KIND] > FISHEYE:
            return lenses.linearize(jacobian, width, row, point, pixel, loss)
    return projection.linearize(jacobian, width, row, point, pixel, loss, kinds)


def _corrected(jacobian: Array, width: int, weighted: Linearized, loss: Loss) -> Linearized:
    """With Triggs's correction.

    For the curvature a along the residual r, that multiplies the Jacobians by I - (1 - sqrt a) r r' / r'r, and divides
    r by sqrt a, which keeps the gradient.
    """
    r0, r1, g0, g1 = weighted
    square = r0 * r0 + r1 * r1
    curvature = projection.curvature(square, loss)
    root = math.sqrt(curvature)
    share = (root - 1.0) / square if curvature < 1.0 else 0.0
    a0, a1 = share * r0, share * r1
    for k in range(MAX_WIDTH):  # a loop to `width` would not be unrolled, and would keep its caller's loop scalar
        if k < width:
            along_r = r0 * jacobian[0, k] + r1 * jacobian[1, k]
            jacobian[0, k] += a0 * along_r
            jacobian[1, k] += a1 * along_r
    per_root = 1.0 / root
    return r0 * per_root, r1 * per_root, plus(g0, a0 * r0, g0, a0 * r1, g1), plus(g1, a1 * r0, g0, a1 * r1, g1)


def _linearize(
    jacobian: Array, width: int, row: Array, point: Vector, pixel: Array, scene: Scene, is_robust: bool | None
) -> Linearized:
    loss = Loss(0, 1.0, 1.0) if is_robust is None else scene.loss
    weighted = reweighted(jacobian, width, row, point, pixel, loss, scene.has_lenses, scene.has_bearings, scene.kinds)
    if is_robust is None:
        return weighted
    return _corrected(jacobian, width, weighted, loss) if loss.least_curvature < 1.0 else weighted


def linearize(jacobian: Array, width: int, row: Array, point: Vector, pixel: Array, scene: Scene) -> Linearized:
    """As `reweighted`, for the `scene`, and with Triggs's correction."""
    return _linearize(jacobian, width, row, point, pixel, scene, scene.is_robust)
