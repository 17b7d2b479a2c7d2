"""Who holds and who owns each part of each parameter, and the buckets that carry them. Plain data: no MPI.

Ranks with the same parameters are replicas, and form a data-parallel group. Each owns an equal shard of every
parameter. A parameter that several groups hold, such as a tied embedding or a norm under tensor parallelism, is owned
by the group with the fewest elements.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

BUCKET = 1 << 22
"""Elements."""


class Piece(NamedTuple):
    """Number `part` of so many equal `parts` of each owner's shard of a parameter with `size` elements.

    Cuts fall between rows of `row` elements.
    """

    name: str
    size: int
    part: int = 0
    parts: int = 1
    row: int = 1

    def of(self, owner: int, owners: int) -> slice:
        """Its elements in the flat parameter, for the n-th owner."""
        first = owner * self.parts + self.part
        total = owners * self.parts
        rows = self.size // max(self.row, 1)
        return slice(rows * first // total * self.row, rows * (first + 1) // total * self.row)


class Bucket(NamedTuple):
    """The pieces of one reduce-scatter, or all-gather, among the `holders`. The `owners` are some or all of those."""

    holders: list[int]
    owners: list[int]
    pieces: list[Piece]


def fill_buckets(holders: list[int], owners: list[int], parameters: Iterable[Piece], size: int) -> list[Bucket]:
    """Buckets of about `size` elements for whole `parameters`, in their order. A large one is cut into pieces."""
    buckets: list[Bucket] = []
    room = 0
    for whole in parameters:
        parts = max(-(-whole.size // size), 1)
        for part in range(parts):
            if not buckets or whole.size // parts > room:
                buckets.append(Bucket(holders, owners, []))
                room = size
            buckets[-1].pieces.append(whole._replace(part=part, parts=parts))
            room -= whole.size // parts
    return buckets


def buckets_of(
    kind: int, kinds: Sequence[tuple[Mapping[str, int], list[int]]], rows: Mapping[str, int] | None = None
) -> list[Bucket]:
    """The buckets of group number `kind`. `kinds` has each data-parallel group's parameter sizes and its ranks.

    They run from the last parameter to the first, as a backward pass does. Those that other groups hold too follow,
    in one order on all ranks. `rows` has the `Piece.row` of the parameters where that is not 1.
    """
    sizes = kinds[kind][0]
    totals = [sum(theirs.values()) for theirs, _ in kinds]
    held_by: dict[tuple[int, ...], list[str]] = {}
    for name in reversed(list(sizes)):
        held_by.setdefault(tuple(n for n, (theirs, _) in enumerate(kinds) if name in theirs), []).append(name)
    buckets = []
    for groups in sorted(held_by, key=lambda groups: (len(groups) > 1, groups)):
        names = sorted(held_by[groups]) if len(groups) > 1 else held_by[groups]
        holders = sorted(rank for n in groups for rank in kinds[n][1])
        owners = kinds[min(groups, key=totals.__getitem__)][1]
        wholes = (Piece(name, sizes[name], row=(rows or {}).get(name, 1)) for name in names)
        buckets += fill_buckets(holders, owners, wholes, BUCKET)
    return buckets
