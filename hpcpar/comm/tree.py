"""Reduce arrays over ranks with any associative merge, in a logarithmic number of rounds.

The ranks of each node merge into their first, by a binomial tree. Those leaders trade results by recursive doubling,
so that the network carries one message a node in each round, and hand the result back down. On a single node all
ranks are leaders.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hpcpar.comm.agreement import agreed
from hpcpar.comm.buffers import Buffer, BufferTransfer, check_arrays, signature_of
from hpcpar.comm.library import mpi
from hpcpar.comm.world import World
from hpcpar.core.arrays import Array
from hpcpar.core.errors import InputError

Merge = Callable[[tuple[Array, ...], tuple[Array, ...]], Sequence[Array]]


class Round(NamedTuple):
    """The (sender, receiver) pairs of one round. A receiver merges what it gets, or else takes it as the result."""

    pairs: tuple[tuple[int, int], ...]
    merges: bool = True

    def reversed(self) -> Round:
        """The round that hands results back."""
        return Round(tuple((receiver, sender) for sender, receiver in self.pairs), merges=False)


def plan(nodes: Sequence[int], only: int | None = None) -> list[Round]:
    """The rounds for ranks that lie on these nodes. With `only`, most pairs without that rank are left out."""
    members: dict[int, list[int]] = {}
    for rank, node in enumerate(nodes):
        members.setdefault(node, []).append(rank)
    groups = list(members.values()) if len(members) > 1 else [[rank] for rank in range(len(nodes))]
    shown = [group for group in groups if only is None or only in group]
    inward = [
        Round(tuple((group[i], group[i - gap]) for group in shown for i in range(gap, len(group), 2 * gap)))
        for gap in _powers_below(max(map(len, groups)))
    ]
    leaders = [group[0] for group in groups]
    # Doubling needs a power of two, so the first few leaders pair up.
    if spare := len(leaders) - (1 << len(leaders).bit_length() - 1):
        inward.append(Round(tuple((leaders[2 * i + 1], leaders[2 * i]) for i in range(spare))))
        leaders = leaders[: 2 * spare : 2] + leaders[2 * spare :]
    places = [i for i, leader in enumerate(leaders) if only in (None, leader)]
    across = [
        Round(tuple((leaders[i], leaders[i ^ gap]) for i in sorted({*places, *(i ^ gap for i in places)})))
        for gap in _powers_below(len(leaders))
    ]
    return [*inward, *across, *(step.reversed() for step in reversed(inward))]


def _powers_below(limit: int) -> list[int]:
    return [1 << n for n in range((limit - 1).bit_length())]


@functools.cache
def _rounds(world: World) -> list[tuple[list[int], list[int], bool]]:
    """For each round: whom this rank sends to, whom it hears from, and whether it merges. At first collective."""
    node = world.comm.Split_type(mpi().COMM_TYPE_SHARED)
    nodes = world.comm.allgather(node.bcast(world.rank))
    node.Free()
    return [
        ([b for a, b in pairs if a == world.rank], [a for a, b in pairs if b == world.rank], merges)
        for pairs, merges in plan(nodes, world.rank)
    ]


def merged(world: World, merge: Merge, lower: Buffer, higher: Buffer) -> Buffer:
    """What a user's `merge` makes of two buffers, if it is like them."""
    result = merge(lower.arrays, higher.arrays)
    check_arrays(world, "what merge returns", result)
    if (found := signature_of(result)) != (signature := signature_of(lower.arrays)):
        raise InputError(f"merge must return arrays like its arguments, {signature}, not {found}")
    return Buffer.of(world, result)


def reduce(world: World, operation: str, arrays: Sequence[Array], merge: Merge) -> tuple[Array, ...]:
    """`tree_reduce`, for arrays that are known to be alike on all ranks."""
    signature = signature_of(arrays)
    mine = Buffer.of(world, arrays)
    for receivers, senders, merges in _rounds(world):
        incoming = [(sender, 0, Buffer(world, signature)) for sender in senders]
        BufferTransfer(world, operation, [(receiver, 0, mine) for receiver in receivers], incoming).exchange()
        for sender, _, theirs in incoming:
            if not merges:
                mine = theirs
                continue
            # Both partners of a trade merge in the same order, and so get the same bits.
            lower, higher = (theirs, mine) if sender < world.rank else (mine, theirs)
            mine = merged(world, merge, lower, higher)
    return mine.arrays


def tree_reduce(world: World, arrays: Sequence[Array], merge: Merge) -> tuple[Array, ...]:
    """All ranks' arrays merged, with the same bits on every rank. Collective.

    `merge(a, b)` takes two tuples of arrays like these, and returns a third. It must be associative. Ranks are
    merged within nodes first; if each node holds consecutive ranks, `a` always stands for lower ranks than `b`.

    >>> import hpcpar as hp, numpy as np
    >>> world = hp.init("cpu")
    >>> (product,) = hp.tree_reduce(world, [np.array([2])], lambda a, b: [a[0] * b[0]])
    >>> product.tolist() == [2**world.size]
    True
    """

    def check() -> tuple[None, dict[str, Any]]:
        check_arrays(world, "arrays", arrays)
        return None, {"shapes": [array.shape for array in arrays], "types": [array.dtype.name for array in arrays]}

    agreed(world, "tree reduction", check)
    return reduce(world, "Tree", arrays, merge)
