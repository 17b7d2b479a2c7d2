"""Form a rank's share of the reduced system S x = b, which `schur` derives, or multiply by S without forming it.

Both are sums over observations. To form S, the pairs (n, o) of observations of one point are listed, sorted by their
two images. Each adds C_n' (I [n = o] - Z_n Z_o') C_o to those images' block of S. A GPU splits the sums into the parts
of `segments`, and a CPU into `pair_batches`. Where the list would be too long, and for products, a CPU gives each image
a thread, in `schur`'s kernels. Nothing here is collective.
"""

from __future__ import annotations

import functools

import numpy as np

import hpcpar as hp
from hpcpar.solvers.bundle import observation, schur, segments
from hpcpar.solvers.bundle.blocks import Matrix
from hpcpar.solvers.bundle.pair_batches import Pairs, sum_batches
from hpcpar.solvers.bundle.projection import MAX_WIDTH, Array
from hpcpar.solvers.bundle.schur import H, Scene, Tracks, Width, _jacobian_times, _linearize, _point, _whiten
from hpcpar.solvers.bundle.segments import Parts, SegmentedSum, locate
from hpcpar.solvers.bundle.vectors import dot, vector_at

_ROWS = 3
"""Of a block, for one thread. A whole block's sums would not fit in its registers."""
_PAIRS_PER_PART = 32
_OBSERVATIONS_PER_PART = 8
_MOST_LISTED_PAIRS = 12
_SHORT_LIST = 2**22
"""A CPU's list takes 8 bytes a pair. It may have the first for each observation, and the second beyond those."""
_NO_PAIRS = Pairs(*np.empty((2, 0), np.uint32))


@hp.compiled
def _covisibility(tracks: Tracks, block_of: Array, codes: Array, places: Array, pairs: Pairs) -> int:
    """Go through all pairs by rows of the upper triangle of S, and return the number of its blocks.

    A row's blocks are numbered as they are found. Unless it is empty, `codes` gets each one's row times the images plus
    its column, and each of its pairs adds 1 to its entry of `places`. Unless `pairs` is empty, they are stored at those
    places. `block_of` is room for a row, and is full of -1.
    """
    images = len(block_of)
    found = 0
    for i in range(images):
        first_block = found
        for at in range(tracks.image_starts[i], tracks.image_starts[i + 1]):
            n = tracks.by_image[at]
            p = tracks.point[n]
            first = np.int64(n)
            while first > tracks.starts[p] and tracks.image[first - 1] == i:  # an image can see a point twice
                first -= 1
            for other in range(first, tracks.starts[p + 1]):
                j = tracks.image[np.uint64(other)]  # an unsigned index is not checked for a sign
                if block_of[j] < first_block:
                    block_of[j] = found
                    if len(codes):
                        codes[found] = i * images + j
                    found += 1
                if len(codes):
                    block = np.uint64(block_of[j])
                    place = np.uint64(places[block])
                    places[block] += 1
                    if len(pairs.left):
                        pairs.left[place] = n
                        pairs.right[place] = other
    return found


class ByImages:
    """The sums on a CPU, with a thread for each image, or for each block if it lists the pairs. Not collective.

    Args:
        world: for the device.
        tracks: on the device.
        width: the kernels'.
        is_diagonal: whether only the diagonal blocks of S are formed, or its upper triangle.

    Attributes:
        block_count: how many blocks that is.
    """

    def __init__(self, world: hp.World, tracks: Tracks, width: Width, is_diagonal: bool) -> None:
        self._world = world
        self._tracks = tracks
        self._width = width
        self._is_diagonal = is_diagonal
        self._images = self.block_count = len(tracks.image_starts) - 1
        self._nanoseconds = 50 * len(tracks.image) / max(self._images, 1)
        self._listed: tuple[Array, Pairs] | None = None
        if not is_diagonal:
            self.block_count = self._covisibility(*np.zeros((2, 0), np.int64))

    def _covisibility(self, codes: Array, places: Array, pairs: Pairs = _NO_PAIRS) -> int:
        tracks = Tracks(*map(self._world.to_host, self._tracks))
        return int(_covisibility(tracks, np.full(self._images, -1), codes, places, pairs))

    def entries(self) -> tuple[Array, Array]:
        """The row and the column of each block, on the device, in the order of rows and columns. Not collective.

        It also lists the blocks' pairs, unless they are too many.
        """
        xp = self._world.xp
        if self._is_diagonal:
            return xp.arange(self._images), xp.arange(self._images)
        codes, pair_counts, places = np.zeros((3, self.block_count), np.int64)
        self._covisibility(codes, pair_counts)
        order = np.argsort(codes)
        starts = np.append(0, pair_counts[order].cumsum())
        if starts[-1] <= _MOST_LISTED_PAIRS * len(self._tracks.image) + _SHORT_LIST:
            places[order] = starts[:-1]
            pairs = Pairs(*np.empty((2, starts[-1]), np.uint32))
            self._covisibility(codes, places, pairs)
            self._listed = xp.asarray(starts), Pairs(*map(xp.asarray, pairs))
        rows, columns = np.divmod(codes[order], max(self._images, 1))
        return xp.asarray(rows), xp.asarray(columns)

    def form(self, s: Matrix, b: Array, added: Array, factors: Array, scene: Scene, damping: float) -> None:
        """Set the blocks of `s`, `b`, and the `damping` that is `added` to the diagonal. Not collective.

        `factors` and `scene` are as in `schur`.
        """
        results = s.blocks, b, added
        given = factors, self._tracks, scene, damping, self._width
        if self._listed:
            cost = self._nanoseconds * len(b) / max(self.block_count, 1)
            self._world.apply(sum_batches, self.block_count, *results, *self._listed, *given, cost=cost)
        else:
            cost = 3 * self._nanoseconds
            self._world.apply(schur.form_reduced_system, len(b), *results, *s.plain[:2], *given, cost=cost)

    def to_images(self, out: Array, y: Array, x: Array, added: Array, factors: Array, scene: Scene) -> None:
        """Set `out` to S `x`. `y`, `added`, `factors` and `scene` are as in `schur.to_images`. Not collective."""
        given = y, x, added, factors, self._tracks, scene, self._width
        self._world.apply(schur.to_images, len(x), out, *given, cost=self._nanoseconds)


def _list_pairs(world: hp.World, tracks: Tracks, is_diagonal: bool) -> tuple[Pairs, Array]:
    """The pairs, sorted by block; and where each block's begin."""
    xp = world.xp
    images = max(len(tracks.image_starts) - 1, 1)
    # An image can see a point twice. Both orders of such a pair add to its diagonal block.
    keys = tracks.point.astype(np.int64) * images + tracks.image
    first = xp.searchsorted(keys, keys)
    ends = xp.searchsorted(keys, keys, side="right") if is_diagonal else tracks.starts[1:][tracks.point]
    before = segments.offsets(world, ends - first)
    numbers = xp.arange(int(before[-1]))
    left = xp.searchsorted(before[1:], numbers, side="right").astype(np.uint32)
    right = (numbers + (first - before[:-1])[left]).astype(np.uint32)
    del numbers, first, ends, before

    image = tracks.image.astype(np.min_scalar_type(images * images))  # short keys sort sooner
    keys = image[left] * images + image[right]
    order = xp.argsort(keys, kind="stable")
    keys = keys[order]
    is_boundary = xp.ones(len(keys) + 1, bool)
    is_boundary[1:-1] = keys[1:] != keys[:-1]
    return Pairs(left[order], right[order]), xp.flatnonzero(is_boundary)


@hp.kernel(fma=True)
def sum_pairs(
    item: int,
    sums: Array,
    parts: Parts,
    pairs: Pairs,
    factors: Array,
    tracks: Tracks,
    scene: Scene,
    damping: float,
    width: Width,
) -> None:
    """A few rows of a block of S, from one part of its pairs. Not collective.

    A part's row of `sums` is the block, then b, and then the damping that is added to the diagonal.
    """
    size = len(width)
    part, group = divmod(item, (size + _ROWS - 1) // _ROWS)
    block, index, count = locate(part, parts)
    c = hp.local_array((2, MAX_WIDTH), np.float64)
    c_other = hp.local_array((2, MAX_WIDTH), np.float64)
    total = hp.local_array((_ROWS, MAX_WIDTH), np.float64)
    b = hp.local_array(_ROWS, np.float64)
    diagonal = hp.local_array(_ROWS, np.float64)
    for r in range(_ROWS):
        b[r] = diagonal[r] = 0.0
        for k in range(size):
            total[r, k] = 0.0
    at = parts.starts[block] + index
    while at < parts.starts[block + 1]:
        n, other = pairs.left[at], pairs.right[at]
        p = tracks.point[n]
        point = _point(p, scene)
        f = factors[p]
        r0, r1, g0, g1 = _linearize(c, n, point, tracks, scene, width)
        z0, z1 = _whiten(f, g0), _whiten(f, g1)
        _, _, g0, g1 = _linearize(c_other, other, point, tracks, scene, width)
        y0, y1 = _whiten(f, g0), _whiten(f, g1)
        identity = 0.0
        if n == other:
            identity = 1.0
            r0 = r0 - dot(z0, vector_at(f, H))
            r1 = r1 - dot(z1, vector_at(f, H))
        m = identity - dot(z0, y0), -dot(z0, y1), -dot(z1, y0), identity - dot(z1, y1)
        for r in range(_ROWS):
            row = min(_ROWS * group + r, size - 1)
            c0, c1 = c[0, row], c[1, row]
            first, second = c0 * m[0] + c1 * m[2], c0 * m[1] + c1 * m[3]
            for k in range(size):
                total[r, k] = first * c_other[0, k] + (second * c_other[1, k] + total[r, k])
            b[r] -= identity * (c0 * r0 + c1 * r1)
            diagonal[r] += identity * (c0 * c0 + c1 * c1)
        at += count
    if group == 1:  # the translation
        diagonal[2] += schur.AXIAL_SHARE * (diagonal[0] + diagonal[1])
    for r in range(_ROWS):
        row = _ROWS * group + r
        if row < size:
            added = damping * diagonal[r]
            for k in range(size):
                sums[part, row * size + k] = total[r, k] + (added if k == row else 0.0)
            sums[part, size * size + row] = b[r]
            sums[part, size * size + size + row] = added


@hp.kernel(fma=True)
def unwhiten(p: int, v: Array, y: Array, factors: Array) -> None:
    """v = L^-T y, so that Z y = P v, and an observation need not gather its point's factor. Not collective."""
    f = factors[p]
    v[p, 0] = f[0] * y[p, 0] + f[1] * y[p, 1] + f[3] * y[p, 2]
    v[p, 1] = f[2] * y[p, 1] + f[4] * y[p, 2]
    v[p, 2] = f[5] * y[p, 2]


@hp.kernel(fma=True)
def sum_observations(
    part: int,
    sums: Array,
    parts: Parts,
    v: Array,
    x: Array,
    added: Array,
    points: Array,
    pixels: Array,
    scene: Scene,
    width: Width,
) -> None:
    """A `part` of `schur.to_images`. `points` and `pixels` are the observations', by image. Not collective."""
    i, index, count = locate(part, parts)
    c = hp.local_array((2, MAX_WIDTH), np.float64)
    total = hp.local_array(MAX_WIDTH, np.float64)
    for k in range(len(width)):
        total[k] = added[i, k] * x[i, k] if index == 0 else 0.0
    at = parts.starts[i] + index
    while at < parts.starts[i + 1]:
        p = points[at]
        _, _, g0, g1 = observation.linearize(c, len(width), scene.images[i], _point(p, scene), pixels[at], scene)
        first, second = _jacobian_times(c, x[i], width)
        first -= dot(g0, vector_at(v[p], 0))
        second -= dot(g1, vector_at(v[p], 0))
        for k in range(len(width)):
            total[k] += c[0, k] * first + c[1, k] * second
        at += count
    for k in range(len(width)):
        sums[part, k] = total[k]


class ByParts:
    """As `ByImages`, with the same `world`, `tracks`, `width` and `is_diagonal`, but many threads. Not collective."""

    def __init__(self, world: hp.World, tracks: Tracks, width: Width, is_diagonal: bool) -> None:
        self._world = world
        self._tracks = tracks
        self._width = width
        self._pairs, self._starts = _list_pairs(world, tracks, is_diagonal)
        self.block_count = len(self._starts) - 1

    def entries(self) -> tuple[Array, Array]:
        """As `ByImages.entries`. Not collective."""
        rows, columns = (self._tracks.image[side[self._starts[:-1]]] for side in self._pairs)
        return rows, columns

    @functools.cached_property
    def _over_pairs(self) -> SegmentedSum:
        return SegmentedSum(self._world, self._starts, _PAIRS_PER_PART, (len(self._width) + 2) * len(self._width))

    def form(self, s: Matrix, b: Array, added: Array, factors: Array, scene: Scene, damping: float) -> None:
        """As `ByImages.form`, of `s`, `b`, `added`, `factors`, `scene` and `damping`. Not collective."""
        size = len(self._width)
        sums = self._world.xp.empty((self.block_count, size + 2, size))
        given = self._pairs, factors, self._tracks, scene, damping, self._width
        self._over_pairs.apply(sum_pairs, -(-size // _ROWS), sums, *given)
        of_images = sums.take(s.plain.starts[:-1], axis=0)
        s.blocks[...] = sums[:, :size]
        b[...] = of_images[:, size]
        added[...] = of_images[:, size + 1]

    @functools.cached_property
    def _over_images(self) -> tuple[SegmentedSum, Array, Array]:
        """The sum, and the observations' points and pixels in its order."""
        world = self._world
        tracks = self._tracks
        pixels = world.xp.asarray(tracks.pixel.take(tracks.by_image, axis=0), order=segments.layout(world))
        over_images = SegmentedSum(world, tracks.image_starts, _OBSERVATIONS_PER_PART, len(self._width))
        return over_images, tracks.point[tracks.by_image], pixels

    def to_images(self, out: Array, y: Array, x: Array, added: Array, factors: Array, scene: Scene) -> None:
        """As `ByImages.to_images`, of `out`, `y`, `x`, `added`, `factors` and `scene`. Not collective."""
        over_images, points, pixels = self._over_images
        v = self._world.xp.empty_like(y)
        self._world.apply(unwhiten, len(v), v, y, factors)
        over_images.apply(sum_observations, 1, out, v, x, added, points, pixels, scene, self._width)


Assembler = ByImages | ByParts


def assembler_for(world: hp.World, tracks: Tracks, width: Width, *, is_diagonal: bool) -> Assembler:
    """What suits the `world`'s device; `tracks`, `width` and `is_diagonal` are as for `ByImages`. Not collective."""
    return (ByParts if segments.is_fine_grained(world) else ByImages)(world, tracks, width, is_diagonal)
