"""The blocks of the reduced system, with a CPU's vector lanes across pairs of observations. Nothing here is collective.

Each pair (n, o) of observations of one point adds C_n' (I [n = o] - Z_n Z_o') C_o to their two images' block of S; see
`schur`. A thread takes a block, and goes through its pairs in batches. A batch's arrays have the pair, or lane, as
their last axis, and the compiler vectorizes the loops over that. All lanes have the same two images, so only the points
are gathered. Each element of the block has `_PARTIAL_SUMS` sums on any CPU, so the width of a vector changes no bit.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

import hpcpar as hp
from hpcpar.solvers.bundle import observation
from hpcpar.solvers.bundle.projection import MAX_WIDTH, Array
from hpcpar.solvers.bundle.schur import AXIAL_SHARE, DAMPING, H, Scene, Tracks, Width, _whiten
from hpcpar.solvers.bundle.vectors import dot, vector_at

_PARTIAL_SUMS = 8
_BATCH = 2 * _PARTIAL_SUMS


class Pairs(NamedTuple):
    """Each pair's observations: `left` is in the image of its block's row, and `right` in that of its column."""

    left: Array
    right: Array


@hp.kernel(fma=True)
def sum_batches(
    block: int,
    blocks: Array,
    b: Array,
    added: Array,
    starts: Array,
    pairs: Pairs,
    factors: Array,
    tracks: Tracks,
    scene: Scene,
    damping: float,
    width: Width,
) -> None:
    """A `block` of S, whose `pairs` begin at `starts[block]`. One on the diagonal also gives a row of `b` and `added`.

    The other arguments are those of `schur.form_reduced_system`. Not collective.
    """
    size = len(width)
    jacobian = hp.local_array((2, MAX_WIDTH), np.float64)
    point = hp.local_array((3, _BATCH), np.float64)
    f = hp.local_array((DAMPING, _BATCH), np.float64)
    identity = hp.local_array(_BATCH, np.float64)
    # The first axis of these four is the pair's side, and the second is the residual's component.
    pixel = hp.local_array((2, 2, _BATCH), np.float64)
    r = hp.local_array((2, 2, _BATCH), np.float64)
    c = hp.local_array((2, 2, MAX_WIDTH, _BATCH), np.float64)
    z = hp.local_array((2, 2, 3, _BATCH), np.float64)
    m_times_c = hp.local_array((2, MAX_WIDTH, _BATCH), np.float64)
    sums = hp.local_array((MAX_WIDTH, MAX_WIDTH, _PARTIAL_SUMS), np.float64)
    b_sums = hp.local_array((MAX_WIDTH, _BATCH), np.float64)
    diagonal_sums = hp.local_array((MAX_WIDTH, _BATCH), np.float64)
    for row in range(size):
        for k in range(size):
            for lane in range(_PARTIAL_SUMS):
                sums[row, k, lane] = 0.0
        for lane in range(_BATCH):
            b_sums[row, lane] = diagonal_sums[row, lane] = 0.0
    for lane in range(_BATCH):
        pixel[0, 0, lane] = pixel[0, 1, lane] = pixel[1, 0, lane] = pixel[1, 1, lane] = 0.0

    first, end = starts[block], starts[block + 1]
    i, j = tracks.image[pairs.left[first]], tracks.image[pairs.right[first]]
    needs_pixels = i == j or scene.is_robust is not None or scene.has_lenses is not None
    while first < end:
        # Lanes beyond the end repeat the last pair, with Z = 0 and I = 0, and so add nothing.
        right = 0  # the side that has the right observations, which is the left one while they are the same
        for lane in range(_BATCH):
            is_used = first + lane < end
            at = np.uint64(min(first + lane, end - 1))  # an unsigned index is not checked for a sign
            n, other = pairs.left[at], pairs.right[at]
            p = tracks.point[n]
            right |= n != other
            identity[lane] = 1.0 if n == other and is_used else 0.0
            for k in range(3):
                point[k, lane] = scene.points[p, k]
            for k in range(H):
                f[k, lane] = factors[p, k] if is_used else 0.0
            if needs_pixels:
                for k in range(2):
                    pixel[0, k, lane] = tracks.pixel[n, k]
                    pixel[1, k, lane] = tracks.pixel[other, k]
                for k in range(H, DAMPING):
                    f[k, lane] = factors[p, k]

        for side in range(right + 1):
            image = scene.images[j if side else i]
            for lane in range(_BATCH):
                r[side, 0, lane], r[side, 1, lane], g0, g1 = observation.linearize(
                    jacobian, size, image, vector_at(point[:, lane], 0), pixel[side, :, lane], scene
                )
                for k in range(size):
                    c[side, 0, k, lane] = jacobian[0, k]
                    c[side, 1, k, lane] = jacobian[1, k]
                z[side, 0, 0, lane], z[side, 0, 1, lane], z[side, 0, 2, lane] = _whiten(f[:, lane], g0)
                z[side, 1, 0, lane], z[side, 1, 1, lane], z[side, 1, 2, lane] = _whiten(f[:, lane], g1)

        for lane in range(_BATCH):
            z0, z1 = vector_at(z[0, 0, :, lane], 0), vector_at(z[0, 1, :, lane], 0)
            y0, y1 = vector_at(z[right, 0, :, lane], 0), vector_at(z[right, 1, :, lane], 0)
            m = identity[lane] - dot(z0, y0), -dot(z0, y1), -dot(z1, y0), identity[lane] - dot(z1, y1)
            for k in range(size):
                c0, c1 = c[right, 0, k, lane], c[right, 1, k, lane]
                m_times_c[0, k, lane] = m[0] * c0 + m[1] * c1
                m_times_c[1, k, lane] = m[2] * c0 + m[3] * c1
        for row in range(size):
            for k in range(size):
                for lane in range(_PARTIAL_SUMS):
                    total = sums[row, k, lane]
                    for half in range(2):
                        pair = half * _PARTIAL_SUMS + lane
                        total = c[0, 0, row, pair] * m_times_c[0, k, pair] + total
                        total = c[0, 1, row, pair] * m_times_c[1, k, pair] + total
                    sums[row, k, lane] = total

        if i == j:
            for lane in range(_BATCH):
                h = vector_at(f[:, lane], H)
                r0 = identity[lane] * (r[0, 0, lane] - dot(vector_at(z[0, 0, :, lane], 0), h))
                r1 = identity[lane] * (r[0, 1, lane] - dot(vector_at(z[0, 1, :, lane], 0), h))
                for k in range(size):
                    c0, c1 = c[0, 0, k, lane], c[0, 1, k, lane]
                    b_sums[k, lane] -= c0 * r0 + c1 * r1
                    diagonal_sums[k, lane] += identity[lane] * (c0 * c0 + c1 * c1)
        first += _BATCH

    for row in range(size):
        for k in range(size):
            blocks[block, row, k] = _total(sums[row, k])
    if i == j:
        for k in range(size):
            b[i, k] = _total(b_sums[k])
            added[i, k] = _total(diagonal_sums[k])
        added[i, 5] += AXIAL_SHARE * (added[i, 3] + added[i, 4])
        for k in range(size):
            added[i, k] *= damping
            blocks[block, k, k] += added[i, k]


def _total(values: Array) -> float:
    total = 0.0
    for lane in range(len(values)):
        total += values[lane]
    return total
