"""Who sends what to whom. Pure functions, whose cost grows with a rank's neighbors and not with the job."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from hpcpar.comm.transport import Plan
from hpcpar.device.base import Box
from hpcpar.grid.layout import Layout


class _Piece(NamedTuple):
    """Along one axis: a range of a padded block, and the range that fills it in the block `step` places on."""

    step: int
    target: tuple[int, int]
    source: tuple[int, int]


def _pieces(n: int, halo: int, *, alone: bool) -> list[_Piece]:
    """The owned range, then the halo's. A block that is `alone` on its axis wraps around as often as it must."""
    pieces = [_Piece(0, (halo, halo + n), (halo, halo + n))]
    for depth in range(0, halo, n if alone else max(halo, 1)):
        width = min(n, halo - depth)
        low, high = halo - depth, halo + n + depth
        pieces.append(_Piece(-1, (low - width, low), (halo + n - width, halo + n)))
        pieces.append(_Piece(1, (high, high + width), (halo, halo + width)))
    return pieces


def halo_plan(layout: Layout, rank: int, halo: int, periodic: Sequence[bool], corners: bool) -> Plan:
    """The halo exchange, in one round: diagonal neighbors send their corners themselves."""
    place, ranks = layout.place(rank), layout.ranks

    def neighbor(steps: Sequence[int]) -> int | None:
        there = [p + step for p, step in zip(place, steps, strict=True)]
        if all(wraps or 0 <= p < n for p, n, wraps in zip(there, ranks, periodic, strict=True)):
            return layout.rank([p % n for p, n in zip(there, ranks, strict=True)])
        return None

    sends: dict[int, list[Box]] = {}
    receives: dict[int, list[Box]] = {}
    copies: list[tuple[Box, Box]] = []
    axes = [_pieces(hi - lo, halo, alone=n == 1) for (lo, hi), n in zip(layout.box(rank), ranks, strict=True)]
    for pieces in itertools.product(*axes):
        steps, target, source = zip(*pieces, strict=True)
        if not 1 <= sum(map(abs, steps)) <= (len(steps) if corners else 1):
            continue
        giver, taker = neighbor(steps), neighbor([-step for step in steps])
        if giver == rank:
            copies.append((target, source))
            continue
        if giver is not None:
            receives.setdefault(giver, []).append(target)
        if taker is not None:
            sends.setdefault(taker, []).append(source)
    return Plan(sends, receives, copies)


def redistribution_plan(old: Layout, old_halo: int, new: Layout, new_halo: int, rank: int) -> Plan:
    """Move owned cells from one layout to another. A layout of one block is rank 0's alone."""

    def routes(mine: Layout, halo: int, theirs: Layout) -> dict[int, list[Box]]:
        if rank > mine.rank([n - 1 for n in mine.ranks]):
            return {}
        block = mine.box(rank)
        return {
            peer: [
                tuple((lo - start + halo, hi - start + halo) for (lo, hi), (start, _) in zip(part, block, strict=True))
            ]
            for peer, part in theirs.overlaps(block)
        }

    sends, receives = routes(old, old_halo, new), routes(new, new_halo, old)
    copies = list(zip(receives.pop(rank, []), sends.pop(rank, []), strict=True))
    return Plan(sends, receives, copies)
