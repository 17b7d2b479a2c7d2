"""Sum gradients into their owners, and hand new values back, a few buckets at a time."""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from hpcpar.comm.agreement import agreed
from hpcpar.comm.parcels import BUCKETS, Parcel, Shipment, form_of
from hpcpar.device.base import Array
from hpcpar.io.errors import InputError
from hpcpar.training.plan import Bucket, Piece, buckets_of

if TYPE_CHECKING:
    from hpcpar.comm.world import World

_AT_ONCE = 3
"""The buckets under way, whose buffers are all the memory that this takes."""


class Parameter(NamedTuple):
    """Two C-ordered arrays of one shape and type. `tied` says that other stages may hold it under the same name."""

    value: Array
    gradient: Array
    tied: bool = False


class Replicas:
    """The parameters of all ranks. Making them is collective.

    `layout` has the size and type of every parameter on any rank, and `owned` this rank's span of its flat elements.
    """

    def __init__(self, world: World, parameters: Mapping[str, Parameter]) -> None:
        def checked() -> tuple[dict[str, tuple[int, str]], dict[str, Any]]:
            for name, (value, gradient, _) in parameters.items():
                plain = all(isinstance(a, world.xp.ndarray) and a.flags.c_contiguous for a in (value, gradient))
                if not plain or form_of([value]) != form_of([gradient]) or value.dtype.char not in "fd":
                    raise InputError(f"{name!r} and its gradient must be alike: C-ordered, and float32 or float64")
            return {name: (p.value.size, p.value.dtype.name) for name, p in parameters.items()}, {}

        mine, ranks = agreed(world, "optimizer", checked), collections.defaultdict(list)
        for rank, digest in enumerate(digests := world.comm.allgather(hashlib.sha256(repr(mine).encode()).digest())):
            ranks[digest].append(rank)
        kinds = {d: world.broadcast(mine, members[0]) for d, members in ranks.items()}
        self.layout: dict[str, tuple[int, str]] = {}
        for name, form in (item for theirs in kinds.values() for item in theirs.items()):
            if self.layout.setdefault(name, form) != form:
                raise InputError(f"the ranks disagree on the size and type of {name!r}: {self.layout[name]}, {form}")
        sizes = [({name: size for name, (size, _) in theirs.items()}, ranks[d]) for d, theirs in kinds.items()]
        buckets = buckets_of(list(kinds).index(digests[world.rank]), sizes)
        self.owned = {
            name: Piece(name, size).of(bucket.owners.index(world.rank), len(bucket.owners))
            for bucket in buckets
            if world.rank in bucket.owners
            for name, size, _, _ in bucket.pieces
        }
        self.values = {name: p.value.reshape(-1) for name, p in parameters.items()}
        self.gradients = {name: p.gradient.reshape(-1) for name, p in parameters.items()}
        self._world, self._buckets = world, [bucket for bucket in buckets if len(bucket.holders) > 1]
        self._unsent, self._ready = collections.deque(self._buckets), set[str]()
        self._under_way: collections.deque[tuple[Shipment, list[tuple[list[Array], Parcel]]]] = collections.deque()

    def ready(self, name: str) -> None:
        """A gradient is complete. This never waits, since a peer may first need more work of this rank."""
        self._ready.add(name)
        while self._under_way and self._under_way[0][0].poll():
            self._land(summing=True)
        while self._unsent and len(self._under_way) < _AT_ONCE:
            if not all(piece.name in self._ready for piece in self._unsent[0].pieces):
                break
            self._post(self._unsent.popleft(), summing=True)

    def reduce(self) -> None:
        """Leave the sum of all holders' gradients in the owned spans. Collective."""
        self._move(iter(self._unsent), summing=True)
        self._unsent, self._ready = collections.deque(self._buckets), set()

    def spread(self) -> None:
        """Copy the owned spans of the values to all holders. Collective."""
        self._move(iter(self._buckets), summing=False)

    def _move(self, buckets: Iterator[Bucket], *, summing: bool) -> None:
        for bucket in buckets:
            if len(self._under_way) == _AT_ONCE:
                self._land(summing=summing)
            self._post(bucket, summing=summing)
        while self._under_way:
            self._land(summing=summing)

    def _post(self, bucket: Bucket, *, summing: bool) -> None:
        world, flat, owners = self._world, self.gradients if summing else self.values, bucket.owners
        shares = {rank: [flat[p.name][p.of(n, len(owners))] for p in bucket.pieces] for n, rank in enumerate(owners)}
        own = shares.pop(world.rank, None)
        others = [] if own is None else [rank for rank in bucket.holders if rank != world.rank]
        if summing:
            sends = {rank: Parcel.of(world, arrays) for rank, arrays in shares.items()}
            targets = dict.fromkeys(others, own or [])
        else:
            sends, targets = dict.fromkeys(others, Parcel.of(world, own or [])), shares
        receives = {rank: Parcel(world, form_of(arrays)) for rank, arrays in targets.items()}
        messages = ([(rank, BUCKETS, parcel) for rank, parcel in way.items()] for way in (sends, receives))
        shipment = Shipment(world, "Gradients" if summing else "Parameters", *messages).post()
        self._under_way.append((shipment, list(zip(targets.values(), receives.values(), strict=True))))

    def _land(self, *, summing: bool) -> None:
        shipment, arrivals = self._under_way.popleft()
        shipment.collect()
        for targets, parcel in arrivals:
            for target, values in zip(targets, parcel.arrays, strict=True):
                if summing:
                    target += values
                else:
                    target[...] = values
