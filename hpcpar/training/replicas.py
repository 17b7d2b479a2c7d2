"""Data parallelism as in ZeRO-1: a reduce-scatter of the gradients, and an all-gather of the updated parameters.

Each element of a parameter has one owner among the ranks that hold it; `plan` says which, and groups the parameters
into buckets. A bucket's reduce-scatter starts as soon as its gradients are complete, and goes on at each later call of
`ready`, so it overlaps the backward pass. The all-gather follows the optimizer's update.
"""

from __future__ import annotations

import collections
import hashlib
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hpcpar.comm.agreement import agreed
from hpcpar.comm.buffers import signature_of
from hpcpar.core.arrays import Array
from hpcpar.core.errors import InputError
from hpcpar.core.shard import Shard
from hpcpar.training import collectives
from hpcpar.training.placement import Placement
from hpcpar.training.plan import buckets_of

if TYPE_CHECKING:
    from hpcpar.comm.world import World


class Parameter(NamedTuple):
    """A model's trainable array, on the world's device.

    Attributes:
        value, gradient: C-ordered arrays of one shape and type. `AdamW` takes float32 and float64.
            A frozen parameter has the gradient None.
        tied: whether other pipeline stages may hold it under the same name, as with tied embeddings.
    """

    value: Array
    gradient: Array
    tied: bool = False


class _Part(NamedTuple):
    """What the other ranks must know of a rank's part of a parameter."""

    name: str
    layout: tuple[tuple[int, ...], str]
    size: int
    row: int


def _describe(
    world: World, parameters: Mapping[str, Parameter], placements: Mapping[str, Placement]
) -> dict[str, _Part]:
    """By keys that are equal where parts are.

    A parameter whose parts are runs of its elements is stored flat, and has owners cut anywhere. Any other keeps its
    shape, and is cut between rows, so that what a rank owns is a box.
    """
    parts = {}
    for name, (value, gradient, _) in parameters.items():
        contiguous = all(isinstance(a, world.xp.ndarray) and a.flags.c_contiguous for a in (value, gradient))
        if not contiguous or signature_of([value]) != signature_of([gradient]) or value.dtype.char not in "fd":
            raise InputError(f"{name!r} and its gradient must be alike: C-ordered, and float32 or float64")
        placement = placements[name]
        if value.shape != placement.local_shape:
            raise InputError(f"{name!r} is {value.shape}, but its placement is {placement.local_shape}")
        shape = (math.prod(placement.shape),) if placement.is_contiguous else placement.shape
        row = 1 if placement.is_contiguous else placement.row
        parts[f"{name} {placement.spans or ''}"] = _Part(name, (shape, value.dtype.name), value.size, row)
    return parts


class Replicas:
    """The parameters of all ranks. Making them is collective.

    `layout` has the shape in a checkpoint and the type of every parameter on any rank. `owned` has this rank's span of
    the flat elements of its part, and `placements` says which part that is. Parts without a placement are whole.
    """

    def __init__(
        self, world: World, parameters: Mapping[str, Parameter], placements: Mapping[str, Placement] | None = None
    ) -> None:
        self.placements = {n: (placements or {}).get(n, Placement(np.shape(p.value))) for n, p in parameters.items()}
        mine = agreed(world, "optimizer", lambda: (_describe(world, parameters, self.placements), {}))
        ranks = collections.defaultdict(list)
        digests = world.allgather(hashlib.sha256(repr(mine).encode()).digest())
        for rank, digest in enumerate(digests):
            ranks[digest].append(rank)
        groups = {d: world.broadcast(mine, members[0]) for d, members in ranks.items()}
        self.layout: dict[str, tuple[tuple[int, ...], str]] = {}
        for part in (part for theirs in groups.values() for part in theirs.values()):
            if self.layout.setdefault(part.name, part.layout) != part.layout:
                both = f"{self.layout[part.name]}, {part.layout}"
                raise InputError(f"the ranks disagree on the size and type of {part.name!r}: {both}")
        sizes = [({key: part.size for key, part in theirs.items()}, ranks[d]) for d, theirs in groups.items()]
        rows = {key: part.row for key, part in mine.items()}
        buckets = buckets_of(list(groups).index(digests[world.rank]), sizes, rows)
        for bucket in buckets:
            bucket.pieces[:] = [piece._replace(name=mine[piece.name].name) for piece in bucket.pieces]
        self.owned = {
            piece.name: piece._replace(part=0, parts=1).of(bucket.owners.index(world.rank), len(bucket.owners))
            for bucket in buckets
            if world.rank in bucket.owners
            for piece in bucket.pieces
        }
        self.values = {name: p.value.reshape(-1) for name, p in parameters.items()}
        self.gradients = {name: p.gradient.reshape(-1) for name, p in parameters.items()}
        self._world = world
        self._buckets = [bucket for bucket in buckets if len(bucket.holders) > 1]
        self._unsent = collections.deque(self._buckets)
        self._ready = set[str]()
        most_holders = max((len(bucket.holders) for bucket in buckets), default=1)
        self._queue = collectives.Queue.among(most_holders)

    def shard(self, name: str, owned: Array) -> Shard:
        """Where a flat array like this rank's owned span of a parameter lies, in the shape that `layout` gives."""
        shape, _ = self.layout[name]
        if not owned.size:
            return Shard(owned.reshape((0,) * len(shape)), (0,) * len(shape), shape)
        placement = self.placements[name]
        first = self.owned[name].start
        if placement.is_contiguous:
            return Shard(owned, (first + sum(placement.start[:1]) * placement.row,), shape)
        start = placement.start[0] + first // placement.row, *placement.start[1:]
        return Shard(owned.reshape(-1, *placement.local_shape[1:]), start, shape)

    def ready(self, name: str) -> None:
        """A gradient is complete. This never waits, since a peer may first need more work of this rank."""
        self._ready.add(name)
        self._queue.progress()
        while self._unsent and not self._queue.is_full:
            if not all(piece.name in self._ready for piece in self._unsent[0].pieces):
                break
            self._start_next_reduction()

    def reduce(self) -> None:
        """Finish the reduce-scatter, which leaves the sum of all holders' gradients in the owned spans. Collective."""
        while self._unsent:
            self._start_next_reduction()
        self._queue.wait_all()
        self._unsent = collections.deque(self._buckets)
        self._ready = set()

    def all_gather(self) -> None:
        """Copy the owned spans of the values to all holders. Collective."""
        for bucket in self._buckets:
            self._queue.start(collectives.all_gather(self._world, bucket, self.values))
        self._queue.wait_all()

    spread = all_gather  # its name in release 0.1.0

    def _start_next_reduction(self) -> None:
        self._queue.start(collectives.reduce_scatter(self._world, self._unsent.popleft(), self.gradients))
