"""Cut a large scene into patches of nearby images that share only their intrinsics, to calibrate those.

Distortion that is not yet known biases every relative rotation alike, and so bends a large block into a dome.
Adjustment takes many iterations to flatten that, and the more the larger the block. A small patch flattens at once. So
the intrinsics are taken from the patches, and the scene is then built again with them. Nothing here is collective.
"""

from __future__ import annotations

import math

import numpy as np

import hpcpar as hp
from hpcpar.solvers.bundle.cameras import Cameras, Flags
from hpcpar.solvers.bundle.mapper.tracks import Observations
from hpcpar.solvers.bundle.partition import order_in_space

_FRAMES = 32
"""In a patch, or up to twice as many."""
_FEWEST_IMAGES = 50
"""That share a lens, for patches to calibrate it."""
_SMALLEST_SCENE = 200
"""Images with such lenses."""


def calibrated_lenses(cameras: Cameras) -> Flags:
    """Which lenses of the `cameras` are worth calibrating on patches."""
    counts = np.bincount(cameras.lens_of, minlength=len(cameras.lenses))
    is_shared = counts >= _FEWEST_IMAGES
    return np.asarray(is_shared & (counts[is_shared].sum() >= _SMALLEST_SCENE))


def cut(world: hp.World, cameras: Cameras, tracks: Observations) -> Observations:
    """The `tracks` within the patch of their middle observation: a box of a k-d tree of the `cameras`."""
    count = len(cameras.frames)
    centers = np.zeros((count, 3))
    centers[cameras.frame_of] = cameras.centers()
    boxes = 2 ** max(math.floor(math.log2(count / _FRAMES)), 0)
    patch_of_frame = np.argsort(order_in_space(centers)) * boxes // count
    patch = world.xp.asarray(patch_of_frame[cameras.frame_of])[tracks.image]
    middles = (tracks.starts[:-1] + tracks.starts[1:]) // 2
    return tracks.keeping(world, patch == patch[middles][tracks.track])[0]
