"""Each pair's relative pose, from the geometry that COLMAP stored when it verified the pair.

A stored pose, or else the essential or the fundamental matrix, gives one candidate. A homography gives two more, which
are what is left for a plane or a pure rotation. Each is refined on the pair's matches, and the best is kept.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hpcpar.io.sfm.database import UNCALIBRATED
from hpcpar.solvers.bundle import quaternions
from hpcpar.solvers.bundle.cameras import Cameras, Flags, Values
from hpcpar.solvers.bundle.mapper import epipolar
from hpcpar.solvers.bundle.mapper.calibration import calibration_matrices, ray_homographies
from hpcpar.solvers.bundle.mapper.inputs import Inputs
from hpcpar.solvers.bundle.projection import Array
from hpcpar.solvers.bundle.rays import pixels_per_radian

FEWEST_MATCHES = 15
"""That fit a pair's pose; COLMAP asks as many of a verified pair."""
_LEAST_SHARE = 0.5
"""Of its matches."""


class ViewGraph(NamedTuple):
    """What is known of a rank's pairs.

    Attributes:
        poses: (pairs, 12), as in `epipolar`.
        inliers: (pairs,), how many matches fit; 0 for a pair that has been rejected.
        baselines: (pairs,), in units of the depth of what the pair sees.
    """

    poses: Values
    inliers: Values
    baselines: Values

    @classmethod
    def unknown(cls, pairs: int) -> ViewGraph:
        """For so many `pairs`, all rejected."""
        return cls(np.zeros((pairs, epipolar.POSE_COLUMNS)), np.zeros(pairs), np.zeros(pairs))

    @property
    def rotations(self) -> Values:
        """(pairs, 3, 3)."""
        return self.poses[:, : epipolar.T].reshape(-1, 3, 3)

    def keeping(self, kept: Flags) -> ViewGraph:
        """With all pairs rejected but the `kept`."""
        return self._replace(inliers=self.inliers * kept)


def _rows(rotations: Values, translations: Values) -> Values:
    """Poses as in `epipolar`. Any direction serves for no translation."""
    lengths = np.linalg.norm(translations, axis=1, keepdims=True)
    directions = np.where(lengths > 1e-100, translations / np.maximum(lengths, 1e-100), [1, 0, 0])
    return np.hstack([rotations.reshape(-1, 9), directions])


def _from_essential(matrices: Values) -> Values:
    """Of the four poses of each, one with the lesser turn. The signs in an SVD, which rounding sets, do not choose."""
    u, _, vt = np.linalg.svd(matrices)
    quarter_turn = np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]])
    both = np.stack([u @ quarter_turn @ vt, u @ quarter_turn.T @ vt]) * np.linalg.det(u @ vt)[:, None, None]
    rows = np.arange(len(u))
    signs = np.sign(u[rows, np.abs(u[:, :, 2]).argmax(axis=1), 2])
    return _rows(both[both.trace(axis1=2, axis2=3).argmax(axis=0), rows], signs[:, None] * u[:, :, 2])


def _from_homography(matrices: Values) -> list[Values]:
    """The two poses of each H = R + t n', but for the sign of t (Ma, Soatto, Kosecka and Sastry, 2004, section 5.3).

    H keeps the lengths of its middle singular vector, and of two unit vectors across that. Each of those spans with it
    a plane on which H is a rotation.
    """
    u, singular, vt = np.linalg.svd(matrices)
    singular = singular / np.maximum(singular[:, 1:2], 1e-100)
    h = np.linalg.det(u @ vt)[:, None, None] * u * singular[:, None] @ vt
    angle = np.arctan2(np.sqrt(np.abs(singular[:, :1] ** 2 - 1)), np.sqrt(np.abs(1 - singular[:, 2:] ** 2)))
    poses = []
    for sign in (1, -1):
        plane = np.stack([vt[:, 1], np.cos(angle) * vt[:, 0] + sign * np.sin(angle) * vt[:, 2]], axis=1)
        image = plane @ h.transpose(0, 2, 1)
        normal = np.cross(plane[:, 0], plane[:, 1])
        rotations = image.transpose(0, 2, 1) @ plane + np.cross(image[:, 0], image[:, 1])[:, :, None] * normal[:, None]
        poses.append(_rows(rotations, np.einsum("nij,nj->ni", h - rotations, normal)))
    return poses


def _candidates(inputs: Inputs, lenses: Values) -> tuple[Values, Flags]:
    """(pairs, 3, 12) poses, and (pairs, 3) flags of those that the database has the geometry for."""
    pairs = inputs.pairs
    k = calibration_matrices(lenses)[inputs.cameras.lens_of]
    k1, k2 = k[inputs.first], k[inputs.second]
    has_f, has_e, has_h = (m.any(axis=(1, 2)) for m in (pairs.fundamental, pairs.essential, pairs.homography))
    takes_f = has_f & (~has_e | (pairs.configuration == UNCALIBRATED))
    essential = np.where(takes_f[:, None, None], k2.transpose(0, 2, 1) @ pairs.fundamental @ k1, pairs.essential)
    general = _from_essential(essential)
    has_pose = pairs.pose[:, 1:].any(axis=1) & pairs.pose[:, :4].any(axis=1)  # the identity stands for none
    if has_pose.any():
        stored = pairs.pose[has_pose]
        general[has_pose] = _rows(quaternions.to_matrices(stored[:, :4]), stored[:, 4:])
    planar = _from_homography(ray_homographies(inputs, lenses))
    return np.stack([general, *planar], axis=1), np.column_stack([has_f | has_e | has_pose, has_h, has_h])


def _tolerances(inputs: Inputs, lenses: Values, pixels: float) -> Array:
    angles = pixels / pixels_per_radian(lenses)[inputs.cameras.lens_of]
    return inputs.world.xp.asarray(0.5 * (angles[inputs.first] + angles[inputs.second]))


def verify(inputs: Inputs, poses: Values, lenses: Values, pixels: float) -> tuple[ViewGraph, Array]:
    """The graph of these `poses`, and whether each match fits within so many `pixels` of the `lenses`. Collective."""
    world, xp = inputs.world, inputs.world.xp
    fits = xp.empty(len(inputs.matches.rows), bool)
    totals = xp.empty((len(poses), 2))
    given = xp.asarray(poses), _tolerances(inputs, lenses, pixels), inputs.matches, inputs.rays(lenses)
    world.apply(epipolar.verify, len(poses), fits, totals, *given, cost=2000)
    inliers, baselines = world.to_host(totals).T.copy()
    graph = ViewGraph(poses, inliers, baselines)
    return graph.keeping(inliers >= np.maximum(FEWEST_MATCHES, _LEAST_SHARE * inputs.pairs.counts)), fits


def estimate(inputs: Inputs, lenses: Values, pixels: float) -> ViewGraph:
    """The pairs' poses under these `lenses`, with matches that fit within so many `pixels`. Collective."""
    world, xp = inputs.world, inputs.world.xp
    poses, is_given = _candidates(inputs, lenses)
    candidates = xp.asarray(poses[is_given])
    found = xp.empty(len(candidates))
    given = xp.asarray(is_given.nonzero()[0].copy()), _tolerances(inputs, lenses, pixels), inputs.matches
    world.apply(epipolar.refine, len(found), candidates, found, *given, inputs.rays(lenses), cost=20_000)
    scores = np.full(is_given.shape, -1.0)
    scores[is_given] = world.to_host(found)
    poses[is_given] = world.to_host(candidates)
    best = poses[np.arange(len(poses)), scores.argmax(axis=1)]
    return verify(inputs, best, lenses, pixels)[0].keeping(is_given.sum(axis=1) > 0)


def implied(inputs: Inputs, cameras: Cameras, pixels: float) -> ViewGraph:
    """As `estimate` for these `inputs` and `pixels`, with the poses that the `cameras` imply. Collective."""
    poses = cameras.poses()
    first, second = poses[inputs.first], poses[inputs.second]
    rotations = second[:, :, :3] @ first[:, :, :3].transpose(0, 2, 1)
    translations = second[:, :, 3] - np.einsum("nij,nj->ni", rotations, first[:, :, 3])
    return verify(inputs, _rows(rotations, translations), cameras.lenses, pixels)[0]
