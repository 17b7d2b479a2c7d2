"""Run a `Plan`: move boxes of arrays between ranks, by requests that are set up once and then started many times.

`transfer` picks one of two ways. `InPlace` describes the boxes to MPI by derived datatypes, and copies nothing itself.
`Packed` gathers them into a buffer with a kernel, which GPUs need, and so does adding to the target.
Either has `begin`, which starts the messages, and `end`, which waits for them. Work may come between the two.

The `sources` and `targets` have an entry for each field that travels: its array, or a list of one array for each of
the rank's blocks.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from hpcpar.comm.headers import Headers
from hpcpar.comm.identity import digest
from hpcpar.comm.library import mpi
from hpcpar.comm.world import World
from hpcpar.core.arrays import Array
from hpcpar.core.datatypes import subarray
from hpcpar.core.errors import InputError
from hpcpar.core.plans import Part, Plan
from hpcpar.device.base import Device
from hpcpar.device.regions import Region

T = TypeVar("T")
_TAGS = range(1 << 12, 3 << 12)
"""Between those of `buffers` and of `shuffle`, with room above for a tag for each field."""


def _blocks(field: Any) -> Sequence[Array]:
    return field if type(field) is list else (field,)


class Transfer:
    """Persistent requests between some arrays, or others of their shape and address. `operation` names it in errors.

    It keeps no array alive: `begin` and `end` are handed them again.

    `contents` describes what travels, alike on all ranks, and decides the messages' tag. So a message of another size
    is never received, which would crash some libraries. The ranks wait, and the watchdog compares their contents.
    """

    def __init__(self, world: World, operation: str, contents: str = "") -> None:
        self._comm = world.comm
        self._channel = world._channel
        self._operation = operation
        self._contents = contents
        self._tag = _TAGS[digest(operation, contents) % len(_TAGS)]
        self._requests: list[Any] = []
        self._datatypes: list[Any] = []
        self.headers = Headers(operation, [])
        self.is_pending = False
        """Whether a `Pending` has begun it, and not yet ended it."""
        MPI = mpi()
        self._start_all = MPI.Prequest.Startall
        self._test_all = MPI.Request.Testall
        self._wait_all = MPI.Request.Waitall
        weakref.finalize(self, _free, self._requests, self._datatypes).atexit = False

    def begin(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        """Start the messages, and make the copies within this rank."""
        self._start_all(self._requests)

    def poll(self) -> bool:
        """Let MPI move the messages on, which most libraries do only inside a call. True once all have arrived."""
        return bool(self._test_all(self._requests))

    def end(self, targets: Sequence[Array]) -> None:
        """Wait until the targets are complete. Collective."""
        self._comm.transferring(self._operation, self._contents, self._wait_all, self._requests)
        self.headers.check()

    def run(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        """`begin`, then `end`."""
        self.begin(targets, sources)
        self.end(targets)


def _free(*handles: list[Any]) -> None:
    """Freeing requests and datatypes is local, unlike freeing a communicator, so it is safe in a finalizer."""
    if not mpi().Is_finalized():
        for group in handles:
            for handle in group:
                handle.Free()


class _LocalCopies:
    """The part of a plan that stays on this rank: one launch for each field and pair of blocks."""

    def __init__(self, device: Device, plan: Plan, targets: Sequence[Any], sources: Sequence[Any], add: bool) -> None:
        pairs: dict[tuple[int, int, int], list[tuple[Region, Region]]] = {}
        for field, (into, out_of) in enumerate(zip(targets, sources, strict=True)):
            for target, source in plan.copies:
                regions = _region(into, target), _region(out_of, source)
                pairs.setdefault((field, target.block, source.block), []).append(regions)
        self._movers = [(*key, device.mover(regions, add=add)) for key, regions in pairs.items()]

    def run(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        for field, target, source, move in self._movers:
            move(_blocks(targets[field])[target], _blocks(sources[field])[source])


def _region(field: Any, part: Part) -> Region:
    return Region.of(_blocks(field)[part.block].shape, part.box)


class InPlace(Transfer):
    """For host arrays: MPI reads and writes them where they lie, through derived datatypes.

    The header, and all boxes of all arrays that go to one rank, travel in one message.
    """

    def __init__(
        self,
        world: World,
        operation: str,
        device: Device,
        plan: Plan,
        targets: Sequence[Any],
        sources: Sequence[Any],
        contents: str = "",
    ) -> None:
        super().__init__(world, operation, contents)
        self.headers = Headers(operation, list(plan.receives))
        for (peer, parts), header in zip(plan.receives.items(), self.headers.incoming, strict=True):
            self._requests.append(
                self._channel.Recv_init(self._message(device, header, targets, parts), peer, self._tag)
            )
        for peer, parts in plan.sends.items():
            message = self._message(device, self.headers.outgoing, sources, parts)
            self._requests.append(self._channel.Send_init(message, peer, self._tag))
        self._peers = [*plan.receives, *plan.sends]
        self._copies = _LocalCopies(device, plan, targets, sources, add=False)

    def poll_peers(self, peers: Container[int]) -> bool:
        """As `poll`, for the messages to and from these ranks."""
        return bool(self._test_all([r for r, peer in zip(self._requests, self._peers, strict=True) if peer in peers]))

    def _message(self, device: Device, header: Array, fields: Sequence[Any], parts: Sequence[Part]) -> list[Any]:
        """mpi4py's description of a buffer: one struct of the header and the boxes, at their absolute addresses."""
        MPI = mpi()
        members = [MPI.DOUBLE.Create_contiguous(len(header))]  # the type of most fields: MPI packs one type faster
        addresses = [header.ctypes.data]
        for field in fields:
            for part in parts:
                array = _blocks(field)[part.block]
                members.append(subarray(array.dtype, array.shape, part.box))
                addresses.append(device.address(array))
        datatype = MPI.Datatype.Create_struct([1] * len(members), addresses, members).Commit()
        _free(members)
        self._datatypes.append(datatype)
        return [MPI.BOTTOM, 1, datatype]

    def begin(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        self._start_all(self._requests)
        self._copies.run(targets, sources)


class _Buffer:
    """The boxes of one field for all other ranks, end to end, and where MPI finds them."""

    def __init__(self, device: Any, field: Any, routes: Mapping[int, Sequence[Part]], staged: bool) -> None:
        self.pairs: dict[int, list[tuple[Region, Region]]] = {}
        """For each block, the (packed, unpacked) regions of its boxes."""
        spans = {}
        size = 0
        for peer, parts in routes.items():
            first = size
            for part in parts:
                region = _region(field, part)
                self.pairs.setdefault(part.block, []).append((region.packed(size), region))
                size += region.size
            spans[peer] = slice(first, size)
        dtype = _blocks(field)[0].dtype if size else bool
        self.packed = device.zeros((size,), dtype)
        self.pinned = device.pinned(size, dtype) if staged and size else None
        seen_by_mpi = self.packed if self.pinned is None else self.pinned
        self.messages = {peer: seen_by_mpi[span] for peer, span in spans.items()}


class Packed(Transfer):
    """For GPU arrays, and wherever values are added: one kernel packs a block's boxes, and one unpacks them.

    Strided datatypes on device memory can be thousands of times slower. The buffers go straight to a CUDA-aware
    MPI, and through pinned host memory to any other.
    """

    def __init__(
        self,
        world: World,
        operation: str,
        plan: Plan,
        targets: Sequence[Any],
        sources: Sequence[Any],
        add: bool,
        contents: str = "",
    ) -> None:
        super().__init__(world, operation, contents)
        device = world._backend
        self._device: Any = device
        self._incoming = [_Buffer(device, field, plan.receives, world._is_staged) for field in targets]
        self._outgoing = [_Buffer(device, field, plan.sends, world._is_staged) for field in sources]
        self._packers = [
            {block: device.mover(pairs) for block, pairs in buffer.pairs.items()} for buffer in self._outgoing
        ]
        self._unpackers = [
            {block: device.mover([(b, a) for a, b in pairs], add=add) for block, pairs in buffer.pairs.items()}
            for buffer in self._incoming
        ]
        self._copies = _LocalCopies(device, plan, targets, sources, add)
        self.headers = Headers(operation, list(plan.receives))
        receive = self._channel.Recv_init
        send = self._channel.Send_init
        self._requests += [
            receive(row, peer, self._tag) for row, peer in zip(self.headers.incoming, plan.receives, strict=True)
        ]
        self._requests += [send(self.headers.outgoing, peer, self._tag) for peer in plan.sends]
        for post, buffers in ((receive, self._incoming), (send, self._outgoing)):
            for tag, buffer in enumerate(buffers, self._tag + 1):
                self._requests += [post(message, peer, tag) for peer, message in buffer.messages.items()]

    def begin(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        if self._requests:
            for packers, buffer, source in zip(self._packers, self._outgoing, sources, strict=True):
                for block, pack in packers.items():
                    pack(buffer.packed, _blocks(source)[block])
                if buffer.pinned is not None:
                    self._device.download(buffer.pinned, buffer.packed)
            # MPI knows nothing of streams. This also ends the last round's reading of the incoming buffers.
            self._device.synchronize()
            self._start_all(self._requests)
        self._copies.run(targets, sources)

    def end(self, targets: Sequence[Array]) -> None:
        super().end(targets)
        for unpackers, buffer, target in zip(self._unpackers, self._incoming, targets, strict=True):
            if buffer.pinned is not None:
                self._device.upload(buffer.packed, buffer.pinned)
            for block, unpack in unpackers.items():
                unpack(_blocks(target)[block], buffer.packed)


def transfer(
    world: World,
    operation: str,
    plan: Plan,
    targets: Sequence[Any],
    sources: Sequence[Any],
    *,
    add: bool = False,
    contents: str = "",
) -> Transfer:
    """The fastest transfer for the world's device. With `add`, values are added to the targets. Not collective."""
    if add or world.device == "gpu":
        return Packed(world, operation, plan, targets, sources, add, contents)
    return InPlace(world, operation, world._backend, plan, targets, sources, contents)


class Transfers:
    """Several transfers as one. Each is given with its arrays, which are both its sources and its targets."""

    def __init__(self, parts: Sequence[tuple[Transfer, Sequence[Array]]]) -> None:
        self._parts = parts

    def begin(self, *_: Any) -> None:
        """Start them all."""
        for planned, arrays in self._parts:
            planned.begin(arrays, arrays)

    def poll(self) -> bool:
        """As `Transfer.poll`."""
        return all([planned.poll() for planned, _ in self._parts])  # noqa: C419 (each must be polled)

    def end(self, *_: Any) -> None:
        """Wait for them all. Collective."""
        for planned, arrays in self._parts:
            planned.end(arrays)

    def run(self, *_: Any) -> None:
        """`begin`, then `end`."""
        self.begin()
        self.end()


_pending: set[Pending[Any]] = set()
"""MPI reads and writes their arrays, so these stay alive even if the caller drops them."""


class Pending(Generic[T]):
    """A transfer that has begun. Call `end`, or use it in a `with` statement, which ends it after the block.

    Until then, neither change what is being sent nor use what is being received. All ranks must begin their transfers
    in one order, and end them in one order.
    """

    def __init__(
        self, planned: Transfer, targets: Sequence[Any], sources: Sequence[Any], then: Callable[[], T]
    ) -> None:
        self._transfer = planned
        self._arrays = targets, sources
        self._then = then
        planned.is_pending = True
        _pending.add(self)
        planned.begin(targets, sources)

    def poll(self) -> bool:
        """Let MPI move the messages on, as most libraries do only inside a call. True once all have arrived.

        Not collective. To wait, call `end`, which the watchdog sees; it does not see a loop over this.
        """
        return self not in _pending or self._transfer.poll()

    def end(self) -> T:
        """Wait for the messages, and return the call's result, if it has one. Collective."""
        if self not in _pending:
            raise InputError("this transfer has already ended")
        try:
            self._transfer.end(self._arrays[0])
        finally:
            self._transfer.is_pending = False
        _pending.remove(self)
        return self._then()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        if kind is None and self in _pending:
            self.end()
