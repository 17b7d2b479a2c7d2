"""Sets of a rank's cells, cut into work for its device."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcpar.core.arrays import Array, IndexBox
from hpcpar.core.errors import InputError
from hpcpar.grid.overlap import Overlap
from hpcpar.grid.subdomain import Subdomain

_COARSE = 8
_BOX_HEIGHT = 3
"""Coarse cells in the height of a box: fused kernels compute a border around each box again."""


class Cells:
    """Some of a rank's cells, for `Grid.apply(..., where=)`; made by `Grid.cells`, `near` and `edge`.

    `boxes` are in local indices. At least `margin` cells of the array lie beyond them, so a kernel may reach that far.
    The device cuts boxes into tiles, which are its threads' units of work.
    """

    def __init__(self, grid: Subdomain, boxes: Sequence[IndexBox], margin: int, *, is_edge: bool = False) -> None:
        self.boxes = [box for box in boxes if all(lo < hi for lo, hi in box) and not grid.is_idle]
        self.margin = margin
        self.is_edge = is_edge
        self.checked_calls: set[Any] = set()
        """Those that `hazards` has accepted on these cells."""
        self.layout = grid.layout, grid.halo
        self._device = grid.world._backend
        self.launches = self._device.launch_cache()
        self._plan = grid._halo_plan
        self._halo = grid.halo
        self._padded = grid._padded_shape
        self._grown: dict[tuple[int, int], Cells] = {}

    def grown(self, low: int, high: int) -> Cells:
        """These cells, and so many more below and above them along each axis."""
        if (low, high) not in self._grown:
            grown = self._grown[low, high] = copy.copy(self)
            vars(grown).pop("_tiles", None)
            grown.boxes = [tuple((lo - low, hi + high) for lo, hi in box) for box in self.boxes]
        return self._grown[low, high]

    def run(self, launch: Callable[[Any], None]) -> None:
        """Run a bound kernel over the cells."""
        if self.boxes:
            launch(self._tiles)

    @functools.cached_property
    def _tiles(self) -> Any:
        return self._device.tile(self.boxes)

    @functools.cached_property
    def overlap(self) -> Overlap:
        """The same cells, in the order of a kernel that runs while the halos travel."""
        return Overlap(self._device, self.boxes, self._plan, self._padded, self._halo)


def near(grid: Subdomain, mask: Array | tuple[Array, ...]) -> Cells:
    """See `Grid.near`."""
    world = grid.world
    shape = tuple(hi - lo for lo, hi in grid._owned_box)
    if isinstance(mask, tuple):
        if (shapes := [line.shape for line in mask]) != [(n,) for n in shape]:
            raise InputError(f"the masks must be vectors along the axes of the owned cells, {shape}, not {shapes}")
    elif mask.shape != shape:
        raise InputError(f"the mask must have the shape of the owned cells, not {mask.shape}")
    shared = [
        (wraps or owned.start > 0, wraps or owned.stop < n)
        for owned, n, wraps in zip(grid.slices, grid.shape, grid.periodic, strict=True)
    ]
    if grid.is_idle:
        boxes = []
    elif isinstance(mask, tuple):
        boxes = box_near([world.to_host(line) for line in mask], shared)
    elif isinstance(mask, np.ndarray):
        boxes = boxes_near(mask, shared, as_one=world.device == "gpu")
    else:  # on a GPU each box is a launch, and the projections that one box needs are few bytes
        lines = world.to_host(world.xp.concatenate(projections(mask)))
        boxes = box_near(np.split(lines, np.cumsum(shape[:-1])), shared)
    return Cells(grid, [tuple((lo + grid.halo, hi + grid.halo) for lo, hi in box) for box in boxes], grid.halo)


def projections(mask: Array) -> list[Array]:
    """For each axis, the vector of whether any cell at that index is true."""
    axes = range(mask.ndim)
    return [mask.any(axis=tuple(a for a in axes if a != axis)) if mask.ndim > 1 else mask for axis in axes]


def box_near(lines: Sequence[NDArray[np.bool_]], shared: Sequence[tuple[bool, bool]]) -> list[IndexBox]:
    """As `boxes_near`, with at most one box, from the `projections` of the mask."""
    whole = [(0, len(line)) for line in lines]
    boxes = []
    marked = [np.flatnonzero(line) // _COARSE for line in lines]
    if all(map(len, marked)):
        boxes.append([(int(coarse[0] - 1) * _COARSE, int(coarse[-1] + 2) * _COARSE) for coarse in marked])
    for axis, (line, sides) in enumerate(zip(lines, shared, strict=True)):
        spans = (0, _COARSE), ((len(line) // _COARSE - 1) * _COARSE, len(line))
        boxes += [[*whole[:axis], span, *whole[axis + 1 :]] for span in itertools.compress(spans, sides)]
    if not boxes:
        return []
    lows = [max(min(box[axis][0] for box in boxes), 0) for axis in range(len(lines))]
    highs = [min(max(box[axis][1] for box in boxes), len(line)) for axis, line in enumerate(lines)]
    return [tuple(zip(lows, highs, strict=True))]


def boxes_near(mask: NDArray[np.bool_], shared: Sequence[tuple[bool, bool]], *, as_one: bool) -> list[IndexBox]:
    """Disjoint boxes that hold all cells within `_COARSE` of the mask, or of the `shared` (low, high) sides."""
    if as_one or mask.ndim != 2:
        return box_near(projections(mask), shared)
    shape = mask.shape
    coarse_mask = mask
    for axis in range(mask.ndim):  # to coarse cells of 8^n, and then one of those wider
        lines = np.moveaxis(coarse_mask, axis, 0)
        coarse = np.zeros((-(-len(lines) // _COARSE) + 2, *lines.shape[1:]), bool)
        for offset in range(min(_COARSE, len(lines))):
            coarse[1 : 1 + len(lines[offset::_COARSE])] |= lines[offset::_COARSE]
        coarse_mask = np.moveaxis(coarse[:-2] | coarse[1:-1] | coarse[2:], 0, axis)
    for axis, (low, high) in enumerate(shared):
        lines = np.moveaxis(coarse_mask, axis, 0)
        lines[:1] |= low
        lines[max(shape[axis] - _COARSE, 0) // _COARSE :] |= high
    spans: list[list[tuple[int, int]]] = []
    above: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for top in range(0, len(coarse_mask), _BOX_HEIGHT):
        edges = np.flatnonzero(
            np.diff(coarse_mask[top : top + _BOX_HEIGHT].any(axis=0), prepend=False, append=False)
        ).tolist()
        runs = list(zip(edges[::2], edges[1::2], strict=True))
        spans += (fresh := {run: [(top, top), run] for run in runs if run not in above}).values()
        above = {run: above.get(run) or fresh[run] for run in runs}
        for span in above.values():  # a run that repeats the band before lengthens its box
            span[0] = (span[0][0], top + _BOX_HEIGHT)
    return [
        tuple((lo * _COARSE, min(hi * _COARSE, n)) for (lo, hi), n in zip(span, shape, strict=True)) for span in spans
    ]
