"""Which part of a parameter a rank holds. Plain data: no MPI."""

from __future__ import annotations

import math
from typing import NamedTuple

from hpcpar.core.errors import InputError


class Placement(NamedTuple):
    """A rank's part of a parameter. `Placement(shape)` is replicated, and `shard` cuts that along an axis.

    Ranks whose placements are equal are replicas, and sum their gradients. Placements that differ must not overlap.

    Attributes:
        shape: the whole parameter's.
        spans: (axis, start, stop) for each axis that is sharded.

    >>> half = Placement((6, 4)).shard(1, 2, 4)
    >>> half.local_shape, half.share(0, 2, 3).index
    ((6, 2), (slice(4, 6, None), slice(2, 4, None)))
    """

    shape: tuple[int, ...]
    spans: tuple[tuple[int, int, int], ...] = ()

    def shard(self, axis: int, start: int, stop: int) -> Placement:
        """The elements of this part from `start` to `stop` along `axis`."""
        if not (0 <= axis < len(self.shape) and 0 <= start <= stop <= self.local_shape[axis]):
            raise InputError(f"a part of shape {self.local_shape} has no shard {start}:{stop} along axis {axis}")
        offset = self.start[axis]
        others = [span for span in self.spans if span[0] != axis]
        return Placement(self.shape, tuple(sorted([*others, (axis, offset + start, offset + stop)])))

    def share(self, axis: int, rank: int, ranks: int) -> Placement:
        """The shard of one `rank`, where so many `ranks` split this part evenly along `axis`."""
        length = self.local_shape[axis]
        return self.shard(axis, length * rank // ranks, length * (rank + 1) // ranks)

    @property
    def axes(self) -> tuple[int, ...]:
        """Those that are sharded."""
        return tuple(axis for axis, _, _ in self.spans)

    @property
    def index(self) -> tuple[slice, ...]:  # type: ignore[override]
        """What takes this part from the whole."""
        sharded = {axis: slice(start, stop) for axis, start, stop in self.spans}
        return tuple(sharded.get(axis, slice(0, length)) for axis, length in enumerate(self.shape))

    @property
    def start(self) -> tuple[int, ...]:
        """The index of its first element in the whole."""
        return tuple(span.start for span in self.index)

    @property
    def local_shape(self) -> tuple[int, ...]:
        """This part's shape."""
        return tuple(span.stop - span.start for span in self.index)

    @property
    def size(self) -> int:
        """The number of this part's elements."""
        return math.prod(self.local_shape)

    @property
    def row(self) -> int:
        """The number of this part's elements for each index of the first axis."""
        return math.prod(self.local_shape[1:])

    @property
    def is_contiguous(self) -> bool:
        """Whether only the first axis is sharded, so that each rank's part is one run of the flat parameter."""
        return set(self.axes) <= {0}
