"""What rigs add to the mapper: they tie their images' rotations together, and known baselines give the scale.

A sensor is "placed" once its rotation in its rig is known, from the database or from the frames in which both it and a
placed camera of its rig have a rotation. A rig's reference always is. Nothing here is collective.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from hpcpar.solvers.bundle.cameras import Cameras, Flags, Indices, Values
from hpcpar.solvers.bundle.mapper.rotations import Edges
from hpcpar.solvers.bundle.similarity import Similarity

_CERTAIN = 10**6
"""The inliers and the triangles that a rig's own edge counts as."""
_CANDIDATES = 50
_AGREEMENT = np.radians(5)


def has_placed_sensor(cameras: Cameras, is_placed: Flags) -> Flags:
    """For each image of the `cameras`, whether its sensor `is_placed`."""
    return np.append(is_placed, True)[cameras.sensor_of]


def _anchors(cameras: Cameras, is_placed: Flags) -> Indices:
    """For each image, the first image in its frame whose sensor is placed, or -1."""
    images = np.flatnonzero(has_placed_sensor(cameras, is_placed))[::-1]
    anchors = np.full(len(cameras.frames), -1)
    anchors[cameras.frame_of[images]] = images
    return anchors[cameras.frame_of]


def _sensor_rotations(cameras: Cameras) -> Values:
    """For each image."""
    return np.asarray(np.concatenate([cameras.sensors[:, :, :3], np.eye(3)[None]])[cameras.sensor_of])


def edges(cameras: Cameras, is_placed: Flags, images: Indices) -> Edges:
    """An edge to each of these `images` whose sensor `is_placed`, from the first such image of its frame."""
    anchors = _anchors(cameras, is_placed)
    second = images[(has_placed_sensor(cameras, is_placed) & (anchors != np.arange(len(anchors))))[images]]
    first = anchors[second]
    from_rig = _sensor_rotations(cameras)
    certain = np.full(len(second), _CERTAIN)
    return Edges(first, second, from_rig[second] @ from_rig[first].transpose(0, 2, 1), certain.astype(float), certain)


def _consensus(matrices: Values) -> Values:
    """The mean of the largest group of rotations that agree."""
    from scipy.spatial.transform import Rotation  # slow to import, and only rigs need it

    candidates = matrices[:: 1 + len(matrices) // _CANDIDATES]
    agree = np.einsum("aij,bij->ab", candidates, matrices) > 1 + 2 * np.cos(_AGREEMENT)
    return np.asarray(Rotation.from_matrix(matrices[agree[agree.sum(axis=1).argmax()]]).mean().as_matrix())


def oriented(cameras: Cameras, is_placed: Flags, rotations: Values, component: Indices) -> tuple[Cameras, Flags]:
    """The `cameras` with the frames and the sensors that the images' `rotations` give; and which sensors are placed.

    Rotations can be compared only within a `component` of the view graph.
    """
    anchors = _anchors(cameras, is_placed)
    anchored = np.flatnonzero(anchors >= 0)
    of_frames = (_sensor_rotations(cameras).transpose(0, 2, 1) @ rotations)[anchors]
    frames, sensors, is_placed = cameras.frames.copy(), cameras.sensors.copy(), is_placed.copy()
    frames[cameras.frame_of[anchored], :, :3] = of_frames[anchored]
    comparable = anchored[component[anchored] == component[anchors[anchored]]]
    for sensor in np.flatnonzero(~is_placed):
        images = comparable[cameras.sensor_of[comparable] == sensor]
        if len(images):
            sensors[sensor, :, :3] = _consensus(rotations[images] @ of_frames[images].transpose(0, 2, 1))
            is_placed[sensor] = True
    return dataclasses.replace(cameras, frames=frames, sensors=sensors), is_placed


def to_scale(cameras: Cameras, given: Cameras, is_calibrated: Flags) -> Cameras:
    """The `cameras`, scaled so that the sensors for which `is_calibrated` have the baselines of those `given`."""
    found, known = (float(np.linalg.norm(c.sensors[is_calibrated, :, 3])) for c in (cameras, given))
    if not (found and known):
        return cameras
    scaled: Cameras = Similarity(known / found, np.eye(3), np.zeros(3)).of_cameras(cameras)
    return scaled
