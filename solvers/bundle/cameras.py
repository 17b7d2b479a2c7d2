"""The poses and intrinsics of images, and their parameter blocks.

The terms are COLMAP's. A frame is a rig at one instant, with the pose `rig_from_world`. A sensor is a camera of a rig
other than its reference, with the pose `sensor_from_rig`. An image's `cam_from_world` is their product. Without rigs,
each image is its own frame. A lens is a set of intrinsics, which images may share. Nothing here is collective.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcpar import InputError
from hpcpar.solvers.bundle import lenses as kinds
from hpcpar.solvers.bundle import quaternions
from hpcpar.solvers.bundle.lenses import K3, K4, K5, K6, SX1, SX2, SY1, SY2
from hpcpar.solvers.bundle.projection import (
    CX,
    CY,
    FISHEYE,
    FX,
    FY,
    K1,
    K2,
    KIND,
    LENS,
    P1,
    P2,
    POSE,
    RADIAL,
    TANGENTIAL,
)

Values = NDArray[np.float64]
Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]

MODELS = {
    "SIMPLE_PINHOLE": (RADIAL, [FX, CX, CY]),
    "PINHOLE": (RADIAL, [FX, FY, CX, CY]),
    "SIMPLE_RADIAL": (RADIAL, [FX, CX, CY, K1]),
    "RADIAL": (RADIAL, [FX, CX, CY, K1, K2]),
    "OPENCV": (TANGENTIAL, [FX, FY, CX, CY, K1, K2, P1, P2]),
    "SIMPLE_RADIAL_FISHEYE": (FISHEYE, [FX, CX, CY, K1]),
    "RADIAL_FISHEYE": (FISHEYE, [FX, CX, CY, K1, K2]),
    "OPENCV_FISHEYE": (FISHEYE, [FX, FY, CX, CY, K1, K2, P1, P2]),
    "SIMPLE_FISHEYE": (FISHEYE, [FX, CX, CY]),
    "FISHEYE": (FISHEYE, [FX, FY, CX, CY]),
    "FULL_OPENCV": (kinds.RATIONAL, [FX, FY, CX, CY, K1, K2, P1, P2, K3, K4, K5, K6]),
    "THIN_PRISM_FISHEYE": (kinds.THIN_PRISM, [FX, FY, CX, CY, K1, K2, P1, P2, K3, K4, SX1, SY1]),
    "RAD_TAN_THIN_PRISM_FISHEYE": (
        kinds.RADIAL_FIRST,
        [FX, FY, CX, CY, K1, K2, K3, K4, K5, K6, P2, P1, SX1, SX2, SY1, SY2],
    ),
    "FOV": (kinds.FOV, [FX, FY, CX, CY, K1]),
    "SIMPLE_DIVISION": (kinds.DIVISION, [FX, CX, CY, K1]),
    "DIVISION": (kinds.DIVISION, [FX, FY, CX, CY, K1]),
    "EUCM": (kinds.UNIFIED, [FX, FY, CX, CY, K1, K2]),
    "EQUIRECTANGULAR": (kinds.EQUIRECTANGULAR, [FX, FY]),
}
"""COLMAP's camera models: the kind of distortion, and where each parameter stands in ours."""
LENS_KIND = KIND - LENS
"""The column of a lens's kind."""
DISTORTION = [K1, K2, P1, P2, K3, K4, K5, K6, SX1, SX2, SY1, SY2]
PARTS = "frames", "sensors", "lenses"
ROTATION, TRANSLATION, WHOLE_POSE = slice(0, 3), slice(3, POSE), slice(0, POSE)
"""Among an image's parameters."""


def lens_columns(models: Sequence[str]) -> int:
    """How many a table of lenses with these `models` has: 9, or 17 if one has further coefficients."""
    is_wide = any(max(MODELS[model][1]) > LENS_KIND for model in set(models) & MODELS.keys())
    return 1 + (SY2 if is_wide else LENS_KIND)


def lens_table(ids: Sequence[int], models: Sequence[str], parameters: Sequence[Any]) -> Values:
    """The intrinsics, a row for each lens: eight values in the order of `projection`, the kind, and any further ones.

    Args:
        ids: the user's id of each lens, for errors.
        models: each one's name in `MODELS`.
        parameters: each one's, in COLMAP's order.
    """
    table = np.zeros((len(models), lens_columns(models)))
    for row, id_, model, values in zip(table, ids, models, parameters, strict=True):
        if model not in MODELS:
            raise InputError(f"camera {id_} has the model {model}; COLMAP's are {', '.join(MODELS)}")
        row[LENS_KIND], places = MODELS[model]
        if np.shape(values) != (len(places),) or not np.isfinite(values).all():
            raise InputError(f"camera {id_} needs {len(places)} finite parameters for {model}, not {values}")
        row[places] = values
        row[FY] = row[FY if FY in places else FX]
    return table


def poses_of(rotations: Any, translations: Any) -> Values:
    """[R | t] as (n, 3, 4), from n of SciPy's `rotations` and (n, 3) `translations`."""
    return np.concatenate([rotations.as_matrix(), np.reshape(translations, (-1, 3, 1))], axis=2)


def poses_of_quaternions(rotations: Values, translations: Values) -> Values:
    """As `poses_of`, from (n, 4) `rotations` as `quaternions` has them, and (n, 3) `translations`."""
    return np.concatenate([quaternions.to_matrices(rotations), translations[:, :, None]], axis=2)


def _moved(poses: Values, step: Values) -> Values:
    """Translated by delta, and then rotated by omega.

    In that order a center moves linearly, as a point does. When a large block bends, the error of the linear model then
    grows with the distance from a camera to its points, and not with how far they both move.
    """
    if not len(poses):
        return poses
    translated = poses.copy()
    translated[:, :, 3] += step[:, 3:POSE]
    return np.asarray(quaternions.to_matrices(quaternions.from_rotation_vectors(step[:, :3])) @ translated)


@dataclasses.dataclass(frozen=True)
class Cameras:
    """The poses and intrinsics of some images.

    Attributes:
        frames: (f, 3, 4), each `rig_from_world` as [R | t].
        sensors: (s, 3, 4), each `sensor_from_rig`.
        lenses: as `lens_table` makes them.
        frame_of, sensor_of, lens_of: (c,), for each image. The sensor is -1 for a rig's reference, or without a rig.
    """

    frames: Values
    sensors: Values
    lenses: Values
    frame_of: Indices
    sensor_of: Indices
    lens_of: Indices

    def count(self, part: str) -> int:
        """How many there are of a `part`, such as "frames"."""
        return len(getattr(self, part))

    def select(self, images: Indices) -> Cameras:
        """The cameras of these `images` alone, in their order."""
        chosen = Selection.of(self, images)
        return chosen.cameras(*(getattr(self, name)[getattr(chosen, name)] for name in PARTS))

    def poses(self) -> Values:
        """Each image's `cam_from_world` as [R | t], (c, 3, 4)."""
        poses = self.frames[self.frame_of]
        rigged = self.sensor_of >= 0
        sensors = self.sensors[self.sensor_of[rigged]]
        poses[rigged] = sensors[:, :, :3] @ poses[rigged]
        poses[rigged, :, 3] += sensors[:, :, 3]
        return poses

    def centers(self) -> Values:
        """Each image's projection center in the world, (c, 3)."""
        poses = self.poses()
        return np.asarray(-np.einsum("nij,ni->nj", poses[:, :, :3], poses[:, :, 3]))

    def table(self, images: Indices) -> Values:
        """The kernels' row, as `projection` describes it, for each of these `images`."""
        poses = self.poses()[images]
        return np.hstack([poses[:, :, :3].reshape(-1, 9), poses[:, :, 3], self.lenses[self.lens_of[images]]])


class Selection(NamedTuple):
    """The ascending numbers of the frames, sensors and lenses that some images have, and each image's among those."""

    frames: Indices
    sensors: Indices
    lenses: Indices
    frame_of: Indices
    sensor_of: Indices
    lens_of: Indices

    @classmethod
    def of(cls, cameras: Any, images: Indices) -> Selection:
        """For these `images` of the `cameras`."""
        frames, frame_of = np.unique(cameras.frame_of[images], return_inverse=True)
        lenses, lens_of = np.unique(cameras.lens_of[images], return_inverse=True)
        sensor_of = cameras.sensor_of[images]
        sensors = np.unique(sensor_of[sensor_of >= 0])
        sensor_of = np.where(sensor_of >= 0, np.searchsorted(sensors, sensor_of), -1)
        return cls(frames, sensors, lenses, frame_of, sensor_of, lens_of)

    def cameras(self, frames: Values, sensors: Values, lenses: Values) -> Cameras:
        """With these values of the `frames`, `sensors` and `lenses`."""
        return Cameras(frames, sensors, lenses, self.frame_of, self.sensor_of, self.lens_of)


class Unknowns:
    """The cameras' parameter blocks, each as wide as an image's parameters: a pose, and then intrinsics.

    Each frame and each sensor has a block. A lens shares its frame's if no other image uses it, for the preconditioner
    then sees how focal length trades against distance; any other lens has its own.

    Args:
        cameras: which images share what.
        frames, sensors: (f,) and (s,), whether each is free.
        lenses: whether each value of their table is.
        pose: the part of a free pose that is.

    Attributes:
        width: the number of parameters in a block.
        free: (blocks, width), whether each parameter is.
        blocks, first_unknown: (blocks,), each one's number, and that of its first free parameter.
        block_count, count: how many blocks there are, and how many free parameters: the size of the reduced system.
    """

    def __init__(self, cameras: Any, frames: Flags, sensors: Flags, lenses: Flags, *, pose: slice = WHOLE_POSE) -> None:
        self._frames = len(frames)
        self._poses = len(frames) + len(sensors)
        self.width = POSE + int(np.flatnonzero(lenses.any(axis=0)).max(initial=-1)) + 1
        unshared = np.flatnonzero(np.bincount(cameras.lens_of, minlength=len(lenses))[cameras.lens_of] == 1)
        unshared = unshared[np.unique(cameras.frame_of[unshared], return_index=True)[1]]
        self._lens_block = np.full(len(lenses), -1)
        self._lens_block[cameras.lens_of[unshared]] = cameras.frame_of[unshared]
        apart = np.flatnonzero(self._lens_block < 0)
        self._lens_block[apart] = self._poses + np.arange(len(apart))
        self.free = np.zeros((self._poses + len(apart), self.width), bool)
        self.free[: self._poses, pose] = np.concatenate([frames, sensors])[:, None]
        self.free[self._lens_block, POSE:] = lenses[:, : self.width - POSE]
        self.block_count = len(self.free)
        self.blocks = np.arange(self.block_count)
        counts = self.free.sum(axis=1)
        self.first_unknown = np.cumsum(counts) - counts
        self.count = int(counts.sum())

    def select(self, chosen: Selection) -> Unknowns:
        """The blocks of the `chosen` cameras alone. Their numbers, and the counts, stay those of the whole problem."""
        lens_block = self._lens_block[chosen.lenses]
        part = copy.copy(self)
        part.blocks = np.concatenate(
            [chosen.frames, self._frames + chosen.sensors, lens_block[lens_block >= self._poses]]
        )
        part.free = self.free[part.blocks]
        part.first_unknown = self.first_unknown[part.blocks]
        part._frames = len(chosen.frames)
        part._poses = len(chosen.frames) + len(chosen.sensors)
        part._lens_block = np.searchsorted(part.blocks, lens_block)
        return part

    def block_jacobian(self, cameras: Cameras, images: Indices) -> tuple[Indices, Indices, Values]:
        """K, the Jacobian of the parameters of these `images` by the parameter blocks, at the present `cameras`.

        It returns the rows (e,), the columns (e,) and the values (e, width, width) of K's blocks. A frame's step
        (omega, delta) moves the image of a sensor [R | t] by (R omega, R delta + t x R omega).
        """
        frame = cameras.frame_of[images]
        sensor = cameras.sensor_of[images]
        lens = self._lens_block[cameras.lens_of[images]]
        rigged = sensor >= 0
        candidates = np.column_stack([frame, np.where(rigged, len(cameras.frames) + sensor, 0), lens])
        rows, parts = np.nonzero(
            np.column_stack([frame >= 0, rigged, lens != frame]) & self.free[candidates].any(axis=2)
        )
        columns = candidates[rows, parts]
        free = self.free[columns]
        free[:, POSE:] &= (columns == lens[rows])[:, None]
        blocks = np.eye(self.width) * free[:, None, :]
        through_sensor = np.flatnonzero((parts == 0) & rigged[rows] & free[:, :POSE].any(axis=1))
        rotation, translation = np.split(cameras.sensors[sensor[rows[through_sensor]]], [3], axis=2)
        blocks[through_sensor, :3, :3] = blocks[through_sensor, 3:POSE, 3:POSE] = rotation
        blocks[through_sensor, 3:POSE, :3] = np.cross(translation, rotation, axis=1)
        blocks[through_sensor] *= free[through_sensor, None, :]
        return rows, columns, blocks

    links = block_jacobian  # its name in release 0.1.0

    def moved(self, cameras: Cameras, step: Values) -> Cameras:
        """The `cameras` after a `step` of their parameter blocks, (blocks, width)."""
        lenses = cameras.lenses.copy()
        change = step[self._lens_block, POSE:]
        lenses[:, : change.shape[1]] += change
        lenses[:, FY] += change[:, :1].sum(axis=1)
        frames, sensors = np.split(step[: self._poses], [len(cameras.frames)])
        poses: dict[str, Any] = {"frames": _moved(cameras.frames, frames), "sensors": _moved(cameras.sensors, sensors)}
        return dataclasses.replace(cameras, lenses=lenses, **poses)
