"""Run a kernel while its halos travel.

The cells are cut into slabs along the first axis. Until the messages have arrived, a rank computes each slab's part of
the interior, and polls MPI between slabs, as most libraries move a message only inside a call. After that it takes
slabs whole. The shell around the interiors comes last.

The shell at the ends of the last axis has a cell or two in each row, and each costs a miss in the cache. So a CPU first
waits for the messages of those two sides, for as long as that shell would take.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from hpcpar.comm.transport import InPlace, Transfer
from hpcpar.core.arrays import Array, IndexBox
from hpcpar.core.layout import cell_count
from hpcpar.core.plans import Plan
from hpcpar.device.base import Device

_CELLS_BETWEEN_POLLS = 1 << 18
_MOST_POLLS = 64
_SECONDS_FOR_A_ROWS_END = 40e-9


class Overlap:
    """The order of the work on some `boxes` of an array of the shape `padded`, whose `halo` the `plan` fills."""

    def __init__(self, device: Device, boxes: Sequence[IndexBox], plan: Plan, padded: Sequence[int], halo: int) -> None:
        faces = _faces(plan, padded, halo)
        self._slabs = _Slabs(device, boxes, _interior(faces, padded, halo))
        last = len(padded) - 1
        ends = [face for face in faces if face[0] == last > 0]
        self._peers_at_ends = {peer for _, _, peer, _ in ends}
        self._patience = _SECONDS_FOR_A_ROWS_END * sum(cell_count(box) for *_, box in ends) / max(halo, 1)
        others = [face for face in faces if face not in ends]
        is_needed = ends and device.name == "cpu"
        self._in_whole_rows = _Slabs(device, boxes, _interior(others, padded, halo)) if is_needed else None

    def run(self, launch: Callable[[Any], None], halos: Transfer, arrays: list[Array]) -> None:
        """Exchange the `halos` of the `arrays`, and `launch` a kernel on all the boxes. Collective."""
        halos.begin(arrays, arrays)
        slabs = self._slabs
        if self._in_whole_rows and isinstance(halos, InPlace):
            deadline = time.perf_counter() + self._patience
            while not (have_arrived := halos.poll_peers(self._peers_at_ends)) and time.perf_counter() < deadline:
                pass
            slabs = self._in_whole_rows if have_arrived else slabs
        done = 0
        for tiles in slabs.interiors:
            if len(slabs.interiors) > 1 and halos.poll():
                break
            if tiles is not None:
                launch(tiles)
            done += 1
        halos.end(arrays)
        if (rest := slabs.rest(done)) is not None:
            launch(rest)


class _Slabs:
    """`interiors` has the tiles of each slab's part of the `interior`, or None."""

    def __init__(self, device: Device, boxes: Sequence[IndexBox], interior: IndexBox) -> None:
        parts = [split_off_shell(box, interior) for box in boxes]
        cells = sum(cell_count(box) for core, _ in parts for box in core)
        is_polled = device.name == "cpu" and any(shell for _, shell in parts)  # a GPU works while the host waits
        self._count = min(_MOST_POLLS, 1 + cells // (_CELLS_BETWEEN_POLLS * device.threads)) if is_polled else 1
        self._device = device
        self._boxes = boxes
        self._interior = interior
        self._rests: dict[int, Any] = {}
        self.interiors = [self._tiles(self._split(n, n + 1, 0)) for n in range(self._count)]

    def rest(self, done: int) -> Any:
        """The tiles of all that is left after so many slabs' interiors, or None."""
        if done not in self._rests:
            self._rests[done] = self._tiles(self._split(0, done, 1) + self._between(done, self._count))
        return self._rests[done]

    def _tiles(self, boxes: list[IndexBox]) -> Any:
        return self._device.tile(boxes) if boxes else None

    def _between(self, start: int, stop: int) -> list[IndexBox]:
        """The boxes of these slabs."""
        spans = ([lo + (hi - lo) * n // self._count for n in (start, stop)] for (lo, hi), *_ in self._boxes)
        return [((lo, hi), *box[1:]) for (lo, hi), box in zip(spans, self._boxes, strict=True) if lo < hi]

    def _split(self, start: int, stop: int, which: int) -> list[IndexBox]:
        """Their interior (0), or their shell (1)."""
        return [part for box in self._between(start, stop) for part in split_off_shell(box, self._interior)[which]]


Face = tuple[int, bool, int, IndexBox]
"""An axis, whether it is the low side, a rank, and the part of that side's halo which the rank fills."""


def _faces(plan: Plan, padded: Sequence[int], halo: int) -> list[Face]:
    """Corners are left out, as one comes from another rank only if a face beside it does."""
    faces = []
    for peer, parts in plan.receives.items():
        for box, _ in parts:
            sides = [(axis, lo < halo) for axis, (lo, hi) in enumerate(box) if lo < halo or hi > padded[axis] - halo]
            faces += [(*sides[0], peer, box)] if len(sides) == 1 else []
    return faces


def _interior(faces: Sequence[Face], padded: Sequence[int], halo: int) -> IndexBox:
    """The cells that neither read the halo of these faces, nor are being sent across them."""
    lows = [0] * len(padded)
    highs = list(padded)
    for axis, is_low, _, _ in faces:
        (lows if is_low else highs)[axis] = 2 * halo if is_low else padded[axis] - 2 * halo
    return tuple(zip(lows, highs, strict=True))


def split_off_shell(box: IndexBox, interior: IndexBox) -> tuple[list[IndexBox], list[IndexBox]]:
    """The part of `box` within `interior`, and boxes that cover the remainder."""
    core = list(box)
    shell = []
    for axis, ((lo, hi), (inner_lo, inner_hi)) in enumerate(zip(box, interior, strict=True)):
        a, b = max(lo, inner_lo), min(hi, inner_hi)
        if a >= b:
            return [], [box]
        shell += [(*core[:axis], span, *core[axis + 1 :]) for span in ((lo, a), (b, hi)) if span[0] < span[1]]
        core[axis] = (a, b)
    return [tuple(core)], shell
