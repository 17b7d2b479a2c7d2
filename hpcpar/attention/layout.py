"""Which tokens, and which heads, go to which rank. Plain data: no MPI."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from hpcpar.core.errors import InputError

if TYPE_CHECKING:
    from hpcpar.comm.world import World

Span = tuple[int, int]


def positions_of(rank: int, size: int, n_tokens: int, layout: str) -> NDArray[np.int64]:
    """`shard_positions` for any rank of any number."""
    if not isinstance(n_tokens, int | np.integer) or n_tokens < 0:
        raise InputError(f"n_tokens must be a whole number, at least 0, not {n_tokens!r}")
    if layout not in ("zigzag", "contiguous"):
        raise InputError(f"layout must be zigzag or contiguous, not {layout!r}")
    counts = n_tokens // size + (np.arange(size) < n_tokens % size)
    early = (counts + 1) // 2 if layout == "zigzag" else counts
    late = counts - early
    start = early[:rank].sum()
    stop = n_tokens - late[:rank].sum()
    return np.concatenate([np.arange(start, start + early[rank]), np.arange(stop - late[rank], stop)])


def shard_positions(world: World, n_tokens: int, layout: str = "zigzag") -> NDArray[np.int64]:
    """The positions of this rank's tokens. Counts differ by at most one between ranks. Not collective.

    Args:
        world: the ranks that split the sequence.
        n_tokens: the whole sequence's length.
        layout: "contiguous" gives each rank one chunk. "zigzag" gives rank r the r-th chunk from the start and the
            r-th from the end, so that under a causal mask all ranks have the same work in every round.

    Returns:
        A NumPy array of int64, (tokens,), ascending.
    """
    return positions_of(world.rank, world.size, n_tokens, layout)


def distribute_tokens(counts: NDArray[np.int64], new: int) -> NDArray[np.int64]:
    """How many of `new` tokens each rank takes, so that those with the fewest fill up first."""
    ordered = np.sort(counts)
    level = ((new + np.cumsum(ordered)) // np.arange(1, len(counts) + 1)).min()
    shares = np.maximum(level - counts, 0)
    shares[np.flatnonzero(counts + shares == level)[: new - shares.sum()]] += 1
    return np.asarray(shares, np.int64)


def _share(total: int, part: int, parts: int) -> Span:
    return total * part // parts, total * (part + 1) // parts


def head_shares(size: int, heads: int, key_heads: int) -> list[tuple[Span, Span]]:
    """For each of `size` ranks, its (start, stop) of the query `heads` and of the `key_heads`. Not collective.

    They need not divide evenly. With more ranks than key heads, several share one, and split its group.
    """
    group = heads // key_heads
    if size <= key_heads:
        spans = [_share(key_heads, rank, size) for rank in range(size)]
        return [((lo * group, hi * group), (lo, hi)) for lo, hi in spans]
    shares = []
    for head in range(key_heads):
        first, last = _share(size, head, key_heads)
        for lo, hi in (_share(group, n, last - first) for n in range(last - first)):
            shares.append(((head * group + lo, head * group + hi), (head, head + (hi > lo))))
    return shares
