"""Bundle adjustment of arrays, in BAL's conventions or in COLMAP's."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import ArrayLike

import hpcpar as hp
from hpcpar import cli
from hpcpar.solvers.bundle import quaternions
from hpcpar.solvers.bundle.camera_shares import AnyCameras, CameraShare
from hpcpar.solvers.bundle.cameras import MODELS, Cameras, Flags, Values, lens_columns, lens_table, poses_of_quaternions
from hpcpar.solvers.bundle.problem import Problem, Settings
from hpcpar.solvers.bundle.projection import FX, FY, K1, K2
from hpcpar.solvers.bundle.runs import joined
from hpcpar.solvers.bundle.solve import Solution, solve

Intrinsics = Sequence[tuple[str, ArrayLike]]
_FLIP = np.array([[1.0], [-1.0], [-1.0]])
"""BAL's cameras look along -z, with y up; ours along z, with y down."""


class _Arrays(NamedTuple):
    cameras: Values
    points: Values
    intrinsics: list[tuple[str, Values]] | None
    errors: Values
    summary: dict[str, Any]


class Adjusted(_Arrays):
    """What `adjust` returns: a tuple of the first five attributes.

    Attributes:
        cameras, points, intrinsics: adjusted, in the shapes and conventions that they were given in.
        errors: (n,), each point's mean reprojection error in pixels, or -1 if no image sees it.
        summary: the keys of `summary.json`.
        kept: (m,), whether each observation is within the settings' `max_error`; or None, if there is none.
    """

    kept: Flags | None = None


def adjust(
    cameras: ArrayLike,
    points: ArrayLike,
    camera_index: ArrayLike,
    point_index: ArrayLike,
    pixels: ArrayLike,
    settings: Settings | None = None,
    *,
    intrinsics: Intrinsics | None = None,
    intrinsics_index: ArrayLike | None = None,
    sharded: bool = False,
    world: hp.World | None = None,
    out: str | os.PathLike[str] | None = None,
    **options: Unpack[cli.RunOptions],
) -> Adjusted:
    """Adjust cameras and points to their observations, by Levenberg-Marquardt. Collective.

    Args:
        cameras: (c, 9), as in BAL: a rotation vector, a translation, the focal length, k1 and k2. With `intrinsics`,
            (c, 6): the rotation vector and translation of COLMAP's `cam_from_world`.
        points: (n, 3).
        camera_index, point_index: (m,), for each observation.
        pixels: (m, 2).
        settings: the loss, what is held constant, and when to stop.
        intrinsics: a list of COLMAP's (model, parameters).
        intrinsics_index: (c,), which of those each camera uses; by default its own.
        sharded: if False, all ranks give the same arrays. If True, each gives all cameras, any of the observations,
            and its share of the points, whose indices count on from rank to rank; it gets that share back.
        world: the ranks; by default all.
        out: a folder in which the run checkpoints, and from which it resumes.
        options: `overwrite`, `checkpoint_every` and `max_wall`, as for `hp.Run`.

    Two constant cameras, at x = 1 and x = -1, see a point 10 in front of them:

    >>> import hpcpar as hp
    >>> cameras = [(0, 0, 0, x, 0, 0, 800, 0, 0) for x in (-1, 1)]
    >>> constant = Settings(fix_cameras="all", fix_intrinsics="all")
    >>> pixels = [(-40, 80), (120, 80)]
    >>> result = adjust(cameras, [(0, 0, -9)], [0, 1], [0, 0], pixels, constant, world=hp.init("cpu"))
    >>> result.points.round(3).tolist(), result.summary["termination"]
    ([[0.5, 1.0, -10.0]], 'convergence')
    """
    world = world or hp.init()
    with world.together("take the arrays"):
        given = _reals(world, cameras, "cameras", 9 if intrinsics is None else 6)
        xyz = _reals(world, points, "points", 3)
        pixel = _reals(world, pixels, "pixels", 2)
    if world.max(not np.array_equal(given, world.broadcast(given))):
        raise hp.InputError("the ranks were given different cameras")
    signature = len(xyz), len(pixel), xyz[:1].tobytes()
    if not sharded and world.max(signature != world.broadcast(signature)):
        raise hp.InputError("the ranks were given different points or pixels; for shares, pass sharded=True")
    total = world.sum(len(xyz)) if sharded else len(xyz)
    with world.together("take the arrays"):
        image = _indices(world, camera_index, "camera_index", len(pixel), len(given))
        point = _indices(world, point_index, "point_index", len(pixel), total)
        lens_of = np.arange(len(given)) if intrinsics_index is None or intrinsics is None else intrinsics_index
        lens_of = _indices(
            world, lens_of, "intrinsics_index", len(given), len(given if intrinsics is None else intrinsics)
        )
    if not sharded:
        xyz, image, point, pixel = (np.array_split(a, world.size)[world.rank] for a in (xyz, image, point, pixel))
    problem = problem_of(world, given, xyz, image, point, pixel, intrinsics, lens_of)
    solution = solve(world, problem, settings or Settings(), None if out is None else Path(out), **options)
    assert isinstance(solution, Solution)
    xyz, errors = (a if sharded else joined(world, a) for a in (solution.points, solution.errors))
    lenses = [
        (model, row[MODELS[model][1]]) for model, row in zip(problem.models, solution.cameras.lenses, strict=True)
    ]
    moved = camera_rows(given, problem.cameras, solution.cameras)
    result = Adjusted(moved, xyz, None if intrinsics is None else lenses, errors, solution.summary)
    result.kept = solution.kept if sharded or solution.kept is None else joined(world, solution.kept)
    return result


def _reals(world: hp.World, given: ArrayLike, name: str, columns: int) -> Values:
    values = np.ascontiguousarray(world.to_host(given), np.float64)
    if values.ndim != 2 or values.shape[1] != columns:
        raise hp.InputError(f"{name} must have the shape (n, {columns}), not {values.shape}")
    for row in np.flatnonzero(~np.isfinite(values).all(axis=1))[:1]:
        raise hp.InputError(f"{name}[{row}] is {values[row]}, which is not finite")
    return values


def _indices(world: hp.World, given: ArrayLike, name: str, length: int, count: int) -> Any:
    values = world.to_host(given)
    if values.shape != (length,) or (length and values.dtype.kind not in "iu"):
        raise hp.InputError(f"{name} must hold {length} integers, not {values.dtype} of the shape {values.shape}")
    for row in np.flatnonzero((values < 0) | (values >= count))[:1]:
        raise hp.InputError(f"{name}[{row}] is {values[row]}, outside 0 to {count - 1}")
    return values.astype(np.int64, copy=False)


def problem_of(
    world: hp.World,
    rows: Values,
    points: Values,
    image: Any,
    point: Any,
    pixel: Values,
    intrinsics: Intrinsics | None = None,
    lens_of: Any = None,
    *,
    sharded: bool = False,
) -> Problem:
    """The solver's form of the arrays of `adjust`. Collective.

    Args:
        world: the ranks.
        rows: (c, 9) or (c, 6), all cameras.
        points: (n, 3), this rank's share.
        image, point, pixel: (m,), (m,) and (m, 2), this rank's observations.
        intrinsics, lens_of: `adjust`'s `intrinsics` and `intrinsics_index`.
        sharded: whether `rows` is only this rank's run of the cameras, which are then BAL's.
    """
    count = world.sum(len(rows)) if sharded else len(rows)
    if not count:
        raise hp.InputError("the problem has no cameras")
    images = np.arange(count)
    frames = poses_of_quaternions(quaternions.from_rotation_vectors(rows[:, :3]), rows[:, 3:6])
    if intrinsics is None:
        models = ["RADIAL"] * count
        lenses = np.zeros((len(rows), lens_columns(models[:1])))
        lenses[:, [FX, FY, K1, K2]] = rows[:, [6, 6, 7, 8]]
        lens_of = images
        frames = _FLIP * frames
        pixel = pixel * [1, -1]
    else:
        models = [model.upper() for model, _ in intrinsics]
        lenses = lens_table(range(len(models)), models, [values for _, values in intrinsics])
    cameras = Cameras(frames, np.zeros((0, 3, 4)), lenses, images, np.full(count, -1), lens_of)
    return Problem(
        CameraShare.of_runs(world, cameras) if sharded else cameras,
        models,
        images,
        np.arange(len(models)),
        points,
        world.exscan(len(points)) + np.arange(len(points)),
        image,
        point,
        pixel,
        y_is_up=intrinsics is None,
    )


def camera_rows(rows: Values, before: AnyCameras, after: AnyCameras) -> Values:
    """The cameras `after` a run, in the shape and convention of `rows`, from which `before` was made. Not collective.

    A pose that has not moved keeps its very bits.
    """
    bal = rows.shape[1] == 9
    result = rows.copy()
    if (moved := (before.frames != after.frames).any(axis=(1, 2))).any():
        poses = after.frames[moved] * (_FLIP if bal else 1)
        result[moved, :3] = quaternions.to_rotation_vectors(quaternions.from_matrices(poses[:, :, :3]))
        result[moved, 3:6] = poses[:, :, 3]
    if bal:
        result[:, 6:] = after.lenses[:, [FX, K1, K2]]
    return result
