"""Run the reduce-scatter and the all-gather of `rounds` on buckets, without blocking, on either device.

Each collective is a generator. It yields one round's transfer, not yet posted, and is resumed once that is complete.
A `Queue` drives several at once, so that one bucket's first round overlaps another's last.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from hpcpar.comm.buffers import GRADIENTS_TAG, IN_PLACE_TAGS, Buffer, BufferTransfer, Message, signature_of
from hpcpar.comm.world import World
from hpcpar.core.arrays import Array
from hpcpar.training import rounds
from hpcpar.training.plan import Bucket

Collective: TypeAlias = Iterator[BufferTransfer]

_IN_PLACE_BYTES = 1 << 18
"""A longer array is a message of its own, and is not copied. A round's shorter ones are packed into one."""
_MOST_ROUNDS = 32
_SPARE_BUCKETS = 2
"""In flight, beside one for each round. Their buffers are all the memory that communication takes."""


def reduce_scatter(world: World, bucket: Bucket, gradients: Mapping[str, Array]) -> Collective:
    """Leave the sum of all holders' flat `gradients` in each owner's shard. Other shards may be overwritten."""
    shards = _shards(bucket, gradients)
    me = bucket.holders.index(world.rank)
    held: dict[rounds.Block, list[Array]] = {}
    for number, step in enumerate(rounds.reduce_scatter(me, len(shards))):
        outgoing = [shards[block.shard] if block.origin == me else held.pop(block) for block in step.sends]
        incoming = [[world.xp.empty_like(array) for array in shards[block.shard]] for block in step.receives]
        yield from _round(world, "Reduce-scatter", bucket, number, step, outgoing, incoming)
        for block, arrays in zip(step.receives, incoming, strict=True):
            if rounds.sums_in_rank_order(len(shards)):
                held[block] = arrays
            else:
                _add(shards[block.shard], arrays)
    for block in sorted(held):
        _add(shards[me], held[block])


def all_gather(world: World, bucket: Bucket, values: Mapping[str, Array]) -> Collective:
    """Copy each owner's shard of the flat `values` to all holders."""
    shards = _shards(bucket, values)
    me = bucket.holders.index(world.rank)
    for number, step in enumerate(rounds.all_gather(me, len(shards))):
        outgoing = [shards[block.shard] for block in step.sends]
        targets = [shards[block.shard] for block in step.receives]
        yield from _round(world, "All-gather", bucket, number, step, outgoing, targets)


def _shards(bucket: Bucket, flat: Mapping[str, Array]) -> list[list[Array]]:
    """Each holder's shard, as a view of each piece. A holder that is no owner has an empty list."""
    owned = {
        rank: [flat[piece.name][piece.of(n, len(bucket.owners))] for piece in bucket.pieces]
        for n, rank in enumerate(bucket.owners)
    }
    return [owned.get(rank, []) for rank in bucket.holders]


def _chained(blocks: Sequence[list[Array]]) -> list[Array]:
    return [array for block in blocks for array in block]


def _add(targets: list[Array], terms: list[Array]) -> None:
    for target, term in zip(targets, terms, strict=True):
        target += term


def _round(
    world: World,
    operation: str,
    bucket: Bucket,
    number: int,
    step: rounds.Round,
    outgoing: Sequence[list[Array]],
    incoming: Sequence[list[Array]],
) -> Collective:
    """Round `number`, which fills the `incoming` blocks."""
    destination = bucket.holders[step.destination]
    source = bucket.holders[step.source]
    short_sends, sends = _in_place(destination, number, _chained(outgoing))
    short_receives, receives = _in_place(source, number, _chained(incoming))
    if short_sends:
        sends.append((destination, GRADIENTS_TAG + number, Buffer.of(world, short_sends)))
    if short_receives:
        receives.append((source, GRADIENTS_TAG + number, Buffer(world, signature_of(short_receives))))
    yield BufferTransfer(world, operation, sends, receives)
    for n, target in enumerate(short_receives):
        target[...] = receives[-1][2].arrays[n]


def _in_place(peer: int, number: int, arrays: list[Array]) -> tuple[list[Array], list[Message]]:
    """The short arrays; and a message for each long one, with a tag of its own, as they start in any order."""
    short = [array for array in arrays if 0 < array.nbytes < _IN_PLACE_BYTES]
    long = [array for array in arrays if array.nbytes >= _IN_PLACE_BYTES]
    tags = itertools.cycle(IN_PLACE_TAGS[number::_MOST_ROUNDS])
    return short, [(peer, next(tags), Buffer.around(array)) for array in long]


class _Request:
    """A collective that has started. `round` counts those that are complete, and `transfer` is None after the last."""

    def __init__(self, collective: Collective, ticket: int) -> None:
        self._collective = collective
        self.ticket = ticket
        self.round = 0
        self.transfer: BufferTransfer | None = next(collective).post()

    def advance(self) -> None:
        """Wait for the present round, and post the next."""
        assert self.transfer is not None
        self.transfer.wait()
        self.round += 1
        self.transfer = next(self._collective, None)
        if self.transfer is not None:
            self.transfer.post()


class Queue:
    """Collectives in flight. All ranks must start those that they share in one order.

    A message's tag is its round and its place in that, and MPI matches messages of one tag in order.
    So none may overtake an earlier one.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._requests: collections.deque[_Request] = collections.deque()
        self._waiting: collections.deque[tuple[Collective, int]] = collections.deque()
        self._tickets = itertools.count(1)

    @classmethod
    def among(cls, ranks: int) -> Queue:
        """One with room to keep all rounds among so many ranks busy."""
        return cls(rounds.count_rounds(ranks) + _SPARE_BUCKETS)

    @property
    def is_full(self) -> bool:
        """Whether another collective would have to wait for room."""
        return len(self._requests) == self._capacity

    def start(self, collective: Collective) -> int:
        """Post a collective's first round, now or once there is room. It never waits. Returns a ticket for `wait`."""
        self._waiting.append((collective, ticket := next(self._tickets)))
        self._fill()
        return ticket

    def _fill(self) -> None:
        while self._waiting and not self.is_full:
            self._requests.append(_Request(*self._waiting.popleft()))

    def wait(self, ticket: int) -> None:
        """Finish the collective with this ticket, and all before it."""
        while self._requests and self._requests[0].ticket <= ticket:
            self._advance_oldest()

    def progress(self) -> None:
        """Advance all as far as they go without waiting."""
        while self._requests and _is_complete(self._requests[0]):
            self._advance_oldest()
        self._progress_later()

    def wait_all(self) -> None:
        """Finish them all."""
        while self._requests:
            self._advance_oldest()

    def _advance_oldest(self) -> None:
        self._requests[0].advance()
        if self._requests[0].transfer is None:
            self._requests.popleft()
            self._fill()
        self._progress_later()

    def _progress_later(self) -> None:
        """Advance those after the oldest, each at most to the round of the one before it."""
        for earlier, request in itertools.pairwise(list(self._requests)):
            while request.round < earlier.round and _is_complete(request):
                request.advance()
            if request.transfer is None:  # it had fewer rounds; those after it go on at the next call
                self._requests.remove(request)
                self._fill()
                return


def _is_complete(request: _Request) -> bool:
    """Whether its present round is."""
    return request.transfer is not None and request.transfer.poll()
