"""Rotations as unit quaternions (w, x, y, z), in COLMAP's order, on the host. Nothing here is collective.

SciPy's `Rotation` gives the same, but importing it takes longer than adjusting a small model.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]


def from_rotation_vectors(vectors: Values) -> Values:
    """(n, 4) quaternions, from (n, 3) `vectors` that are each an axis times an angle."""
    half_angles = 0.5 * np.hypot.reduce(vectors, axis=1, keepdims=True)
    sinc = np.divide(np.sin(half_angles), half_angles, out=np.ones_like(half_angles), where=half_angles > 0)
    return np.hstack([np.cos(half_angles), 0.5 * sinc * vectors])


def to_rotation_vectors(quaternions: Values) -> Values:
    """The reverse of `from_rotation_vectors`, for `quaternions` with w >= 0. The angles are at most pi."""
    sines = np.hypot.reduce(quaternions[:, 1:], axis=1, keepdims=True)
    angles = 2 * np.arctan2(sines, quaternions[:, :1])
    return np.asarray(quaternions[:, 1:] * np.divide(angles, sines, out=np.zeros_like(sines), where=sines > 0))


def to_matrices(quaternions: Values) -> Values:
    """(n, 3, 3) matrices, from (n, 4) `quaternions` of any length but 0."""
    w, x, y, z = (quaternions / np.hypot.reduce(quaternions, axis=1, keepdims=True)).T
    halves = [
        [0.5 - y * y - z * z, x * y - w * z, x * z + w * y],
        [x * y + w * z, 0.5 - x * x - z * z, y * z - w * x],
        [x * z - w * y, y * z + w * x, 0.5 - x * x - y * y],
    ]
    return np.ascontiguousarray(2 * np.array(halves).transpose(2, 0, 1))


def from_matrices(matrices: Values) -> Values:
    """(n, 4) quaternions with w >= 0, from (n, 3, 3) rotation `matrices`.

    The outer product 4 q q' is linear in the matrix. Each of its rows is a multiple of q, and that with the largest
    diagonal element loses the fewest digits (Shepperd, 1978).
    """
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = matrices.transpose(1, 2, 0)
    outer = np.array(
        [
            [1 + xx + yy + zz, zy - yz, xz - zx, yx - xy],
            [zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx],
            [xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy],
            [yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz],
        ]
    )
    rows = outer[outer.diagonal().argmax(axis=1), :, np.arange(len(matrices))]
    return np.asarray(rows / np.copysign(np.linalg.norm(rows, axis=1, keepdims=True), rows[:, :1]))
