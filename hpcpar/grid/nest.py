"""`hp.Nest`: a finer grid over a box of another's cells, and the transfers between the two.

The two grids are divided among the ranks independently, so that each is balanced. Between them stands the *patch*: the
parent's cells under the nest, divided as the nest is. Messages go only between the parent and the patch. Interpolating
and averaging between the patch and the nest is local, so their bits do not depend on the ranks.

The *seam* is those of the nest's sides that lie inside the parent. The others are on the parent's own edge.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcpar.comm.identity import combined
from hpcpar.core.arrays import Array, IndexBox
from hpcpar.core.errors import InputError
from hpcpar.core.layout import Layout
from hpcpar.core.plans import window_plan
from hpcpar.grid.cells import Cells
from hpcpar.grid.field import Field, check_field, check_no_transfer
from hpcpar.grid.grid import Grid
from hpcpar.grid.overlap import split_off_shell


class Nest:
    """Static refinement of a part of the grid `parent`. Making one is collective.

    Args:
        parent: a grid of cells, which may itself be a nest's.
        box: for each axis, the range (lo, hi) of the parent's cells that the nest covers.
        ratio: the nest's cells along one of the parent's.
        layout: that of `patch`; by default its blocks are equal.

    Attributes:
        grid: the fine cells, with the parent's `halo`.
        patch: the covered cells of the parent, each on the rank of its fine cells. Its halo holds the cells around the
            nest. A fine cell's local index `i` lies in the patch's `(i - grid.halo) // ratio + patch.halo`.
        seams: the (axis, side) of the sides that lie inside the parent, with the side "low" or "high".
        ghosts: for `where` on `grid`, its halo beyond the seams.
        footprint: for `where` on `parent`, the covered cells and one layer around them.

    >>> import hpcpar as hp
    >>> coarse = hp.Grid(hp.init("cpu"), 8, extent=[(0, 8)])
    >>> nest = hp.Nest(coarse, [(2, 5)], ratio=2)
    >>> u, fine = coarse.field(), nest.grid.field()
    >>> u.owned = coarse.coords()[0]
    >>> nest.prolong(u, fine)
    >>> fine.min(), fine.max()
    (2.25, 4.75)
    """

    def __init__(self, parent: Grid, box: Sequence[Sequence[int]], ratio: int, *, layout: Layout | None = None) -> None:
        try:
            self.box: IndexBox = tuple((operator.index(lo), operator.index(hi)) for lo, hi in box)
            self.ratio = operator.index(ratio)
        except (TypeError, ValueError) as error:
            raise InputError(f"a nest takes whole numbers: (lo, hi) for each axis, and a ratio; {error}") from error
        world = parent.world
        world.agree("nest", {"parent": parent, "box": self.box, "ratio": self.ratio})
        _check(parent, self.box, self.ratio)
        self.parent = parent
        extent = [
            (start + lo * step, end if hi == n else start + hi * step)
            for (lo, hi), (start, end), step, n in zip(
                self.box, parent.extent, parent.spacing, parent.shape, strict=True
            )
        ]
        shape = [hi - lo for lo, hi in self.box]
        margin = max(math.ceil(parent.halo / self.ratio), 1) + 1  # and one more, for slopes
        self.patch = Grid(world, shape, extent=extent, halo=margin, layout=layout)
        self.grid = Grid(
            world,
            [n * self.ratio for n in shape],
            extent=extent,
            halo=parent.halo,
            corners=parent.corners,
            layout=self.patch.layout.refined(self.ratio),
        )
        self.seams = [
            (axis, side)
            for axis, (lo, hi) in enumerate(self.box)
            for side, is_inside in (("low", lo > 0), ("high", hi < parent.shape[axis]))
            if is_inside
        ]
        self.ghosts = Cells(self.grid, self._ghost_boxes(), 0, is_edge=True)
        near = [
            (max(lo - 1, owned.start) - offset, min(hi + 1, owned.stop) - offset)
            for (lo, hi), owned, offset in zip(self.box, parent.slices, parent.offset, strict=True)
        ]
        self.footprint = Cells(parent, [tuple(near)], parent.halo)
        self._covered = tuple((0, n) for n in shape)
        self._with_halo = tuple((-margin, n + margin) for n in shape)
        self._near_seams = _disjoint([self._along(self._with_halo, *seam, margin, margin) for seam in self.seams])
        self._beside_seams = tuple(self._along(self._covered, *seam, 0, 1) for seam in self.seams)
        """These four are in the patch's global indices."""
        self._buffers: dict[Any, Field] = {}

    def _ghost_boxes(self) -> list[IndexBox]:
        """Disjoint, so a corner goes with the first of its axes."""
        boxes = []
        rest = [(0, n) for n in self.grid._padded_shape]
        for axis, side in self.seams:
            for edge in self.grid.edge(axis, side).boxes:
                boxes.append((*rest[:axis], edge[axis], *rest[axis + 1 :]))
                rest[axis] = (edge[axis][1], rest[axis][1]) if side == "low" else (rest[axis][0], edge[axis][0])
        return boxes

    def balanced(self, work: Field) -> Nest:
        """The same nest, cut so that the ranks' sums of `work`, a field of `grid`, are nearly equal. Collective."""
        check_field(self.grid, work)
        coarse = self.patch.field()
        coarse.owned = self._mean(work.owned.astype(np.float64), range(self.grid.ndim))
        return Nest(self.parent, self.box, self.ratio, layout=self.patch.balanced(coarse).layout)

    def fetch(self, sources: Sequence[Field], targets: Sequence[Field], *, seams_only: bool = False) -> None:
        """Copy the parent's fields `sources` into the patch's fields `targets`, with their halos. Collective.

        With `seams_only`, just the cells within `patch.halo` of a seam are copied. Where a halo reaches beyond the
        parent, it repeats the parent's outermost cells.
        """
        self._copy("Nest fetch", sources, targets, self._near_seams if seams_only else (self._with_halo,))
        for axis, (lo, _) in enumerate(self.box if not self.patch.is_idle else ()):
            first = -lo - self.patch.offset[axis]
            last = first + sources[0].grid.shape[axis] - 1
            for array in (field.data for field in targets):
                if first > 0:
                    array[self._at(axis, slice(first))] = array[self._at(axis, slice(first, first + 1))]
                if last < self.patch._padded_shape[axis] - 1:
                    array[self._at(axis, slice(last + 1, None))] = array[self._at(axis, slice(last, last + 1))]

    def store(self, sources: Sequence[Field], targets: Sequence[Field], *, beside_seams: bool = False) -> None:
        """Copy the patch's fields `sources` into the parent's fields `targets`. Collective.

        With `beside_seams`, so is the layer of the halo that shares a face with the nest.
        """
        regions = (self._covered, *self._beside_seams) if beside_seams else (self._covered,)
        self._copy("Nest store", targets, sources, regions, to_parent=True)

    def _along(self, box: IndexBox, axis: int, side: str, inward: int, outward: int) -> IndexBox:
        """The part of a box, in the patch's global indices, that is so near to a side."""
        n = self.patch.shape[axis]
        return (*box[:axis], (-outward, inward) if side == "low" else (n - inward, n + outward), *box[axis + 1 :])

    def _at(self, axis: int, index: Any) -> tuple[Any, ...]:
        return (..., index, *[slice(None)] * (self.grid.ndim - 1 - axis))

    def _copy(
        self,
        operation: str,
        on_parent: Sequence[Field],
        on_patch: Sequence[Field],
        regions: tuple[IndexBox, ...],
        to_parent: bool = False,
    ) -> None:
        patch = self.patch
        parent = on_parent[0]._domain
        for theirs, ours in zip(on_parent, on_patch, strict=True):
            check_field(self.parent, theirs)
            check_field(patch, ours)
            if (theirs.dtype, theirs.components, theirs.stagger) != (ours.dtype, ours.components, parent.stagger):
                raise InputError(f"a nest cannot copy between the parent's {theirs} and the patch's {ours}")
        check_no_transfer([*on_parent, *on_patch])
        sources, targets = ([field.data for field in fields] for fields in (on_parent, on_patch))
        key = operation, regions, *(field._storage for field in (*on_parent, *on_patch))
        origin = tuple(lo for lo, _ in self.box)
        sides = parent.layout, parent.halo, patch.layout, patch.halo
        plan = window_plan(*sides, origin, regions, to_parent, patch.world.rank)
        if to_parent:
            sources, targets = targets, sources
        planned = patch._cached_transfer(key, operation, plan, targets, sources)
        planned.headers.describe(combined(field._identity for field in on_parent))
        planned.run(targets, sources)

    def _buffer(self, like: Field, number: int = 0) -> Field:
        """A field of the patch that the three calls below work in."""
        if (key := (like.dtype, like.components, number)) not in self._buffers:
            self._buffers[key] = self.patch.field(like.dtype, like.components)
        return self._buffers[key]

    def _check_pair(self, coarse: Field, fine: Field) -> None:
        check_field(self.parent, coarse)
        check_field(self.grid, fine)
        if coarse.dtype.kind != "f" or (coarse.dtype, coarse.components) != (fine.dtype, fine.components):
            raise InputError(f"a nest needs two real fields of one type and components, not {coarse} and {fine}")

    def prolong(self, coarse: Field, fine: Field, *, ghosts_only: bool = False) -> None:
        """Set `fine` and its halo, or with `ghosts_only` its halo beyond the seams, from `coarse`. Collective.

        The interpolation is linear, with the monotonized central limiter along each axis. It keeps each cell's mean.
        """
        self._check_pair(coarse, fine)
        if coarse.stagger or fine.stagger:
            raise InputError("`prolong` takes fields on the cells, not on their faces")
        self.fetch([coarse], [patch := self._buffer(coarse)], seams_only=ghosts_only)
        whole = Cells(self.grid, [tuple((0, n) for n in self.grid._padded_shape)], 0)
        for box in (self.ghosts if ghosts_only else whole).boxes:
            fine.data[(..., *(slice(*span) for span in box))] = self._interpolated(patch.data, box)

    def _interpolated(self, coarse: Array, box: IndexBox) -> Array:
        """The patch's array on a box of the fine grid's local indices."""
        xp = self.grid.world.xp
        axes = range(self.grid.ndim)
        places = [np.divmod(np.arange(lo, hi) - self.grid.halo, self.ratio) for lo, hi in box]
        window = [slice(cells[0] + self.patch.halo, cells[-1] + self.patch.halo + 1) for cells, _ in places]

        def shifted(axis: int, by: int) -> Array:
            moved = slice(window[axis].start + by, window[axis].stop + by)
            return coarse[(..., *window[:axis], moved, *window[axis + 1 :])]

        def repeated(values: Array) -> Array:
            for axis, (cells, _) in zip(axes, places, strict=True):
                values = xp.take(values, xp.asarray(cells - cells[0]), axis=axis - len(axes))
            return values

        center = shifted(0, 0)
        values = repeated(center)
        for axis, (_, within) in zip(axes, places, strict=True):
            behind = center - shifted(axis, -1)
            ahead = shifted(axis, 1) - center
            low = 2 * xp.minimum(xp.maximum(behind, ahead), 0)
            high = 2 * xp.maximum(xp.minimum(behind, ahead), 0)
            slope = xp.minimum(xp.maximum((behind + ahead) / 2, low), high)
            from_center = ((within + 0.5) / self.ratio - 0.5).reshape(-1, *[1] * (axes[-1] - axis))
            values = values + repeated(slope) * xp.asarray(from_center.astype(coarse.dtype))
        return values

    def _mean(self, fine: Array, axes: Sequence[int]) -> Array:
        """The means of each `ratio` values along some axes, added in a fixed order."""
        for axis in axes:
            fine = sum(fine[self._at(axis, slice(n, None, self.ratio))] for n in range(self.ratio)) / self.ratio
        return fine

    def restrict(self, fine: Field, coarse: Field) -> None:
        """Set each covered cell of `coarse` to the mean of its cells in `fine`. Collective."""
        self._check_pair(coarse, fine)
        if coarse.stagger or fine.stagger:
            raise InputError("`restrict` takes fields on the cells, not on their faces")
        patch = self._buffer(coarse)
        patch.owned = self._mean(fine.owned, range(self.grid.ndim))
        self.store([patch], [coarse])

    def reflux(self, coarse: Field, coarse_flux: Field, fine_flux: Field) -> None:
        """Correct the cells of `coarse` beside the seams, so that what left one grid entered the other. Collective.

        `coarse` has been advanced by `coarse_flux`, which is on the parent's faces across one axis. `fine_flux` is on
        the nest's, and has been summed over the nest's steps. Both are fluxes times their steps' lengths. Call this for
        each axis, and then `restrict`.
        """
        self._check_pair(coarse_flux, fine_flux)
        if len(coarse_flux.stagger) != 1 or fine_flux.stagger != coarse_flux.stagger or coarse.stagger:
            raise InputError("`reflux` takes a field on the cells, and two fluxes with the same `stagger` of one axis")
        (axis,) = coarse_flux.stagger
        values = self._buffer(coarse)
        flux = self._buffer(coarse, 1)
        self.fetch([coarse], [values], seams_only=True)
        self.fetch([coarse_flux], [flux], seams_only=True)
        sides = [side for along, side in self.seams if along == axis]
        others = [other for other in range(self.grid.ndim) if other != axis]

        def layer(grid: Grid, side: str, shift: int = 0) -> tuple[Any, ...]:
            """The outermost faces of the grid's block; or with `shift`, the layer so far above them."""
            index = grid._owned_box[axis][side == "high"] + shift
            return (..., *(slice(index, index + 1) if a == axis else slice(*s) for a, s in enumerate(grid._owned_box)))

        for side in (side for side in sides if self.patch.edge(axis, side).boxes):
            excess = flux.data[layer(self.patch, side)] - self._mean(fine_flux.data[layer(self.grid, side)], others)
            if side == "low":
                values.data[layer(self.patch, side, -1)] += excess / self.parent.spacing[axis]
            else:
                values.data[layer(self.patch, side)] -= excess / self.parent.spacing[axis]
        outside = tuple(self._along(self._covered, axis, side, 0, 1) for side in sides)
        self._copy("Nest store", [coarse], [values], outside, to_parent=True)


def _check(parent: Grid, box: IndexBox, ratio: int) -> None:
    if ratio < 1:
        raise InputError(f"a nest's ratio is 1 or more, not {ratio}")
    if parent.stagger:
        raise InputError("a nest's parent is a grid of cells, not of faces")
    if len(box) != parent.ndim or not all(0 <= lo < hi <= n for (lo, hi), n in zip(box, parent.shape, strict=True)):
        raise InputError(f"a nest's box is a range (lo, hi) of cells along each axis of {parent}, which {box} is not")
    reach = max(math.ceil(parent.halo / ratio), 1)  # of the fine halo, which does not wrap
    for axis, ((lo, hi), n) in enumerate(zip(box, parent.shape, strict=True)):
        if parent.periodic[axis] and not reach <= lo < hi <= n - reach:
            raise InputError(
                f"a nest must leave {reach} of its parent's cells beside a periodic side, "
                f"and the box {box} does not along axis {axis}"
            )


def _disjoint(boxes: Sequence[IndexBox]) -> tuple[IndexBox, ...]:
    """The same cells, none of them twice: MPI does not receive into overlapping parts of an array."""
    found: list[IndexBox] = []
    for number, box in enumerate(boxes):
        parts = [box]
        for earlier in boxes[:number]:
            parts = list(itertools.chain.from_iterable(split_off_shell(part, earlier)[1] for part in parts))
        found += parts
    return tuple(found)
