"""Arrays between two ranks, of shapes that only the sender knows."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from hpcpar.comm.library import mpi
from hpcpar.comm.parcels import LETTERS, Parcel, Shipment, form_of, nudging
from hpcpar.device.base import Array

if TYPE_CHECKING:
    from hpcpar.comm.world import World

_NOTICE = 1 << 9
"""The tag of what announces a parcel: between those of the halo exchange and of parcels."""


class Mail:
    """Sending never waits. A parcel is fetched as soon as it is announced, and kept under its label until asked for.

    A collective call must come between one use of `open` and the next on the same World.
    """

    def __init__(self, world: World, operation: str) -> None:
        self._world, self._channel, self._operation = world, world._channel, operation
        self._inbox: dict[tuple[int, Hashable], tuple[Shipment | None, list[Array]]] = {}
        self._outbox: list[tuple[Any, Shipment]] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Keep all of this rank's messages moving during the block, and then wait until its own have left."""
        with nudging(self._world._backend, self._poll) if mpi().COMM_WORLD.size > 1 else contextlib.nullcontext():
            yield
        self._discard_sent(wait=True)

    def send(self, peer: int, label: Hashable, arrays: Sequence[Array]) -> None:
        """Some of the arrays may be None. Another rank gets copies, but this one the arrays themselves."""
        if peer == self._world.rank:
            self._inbox[peer, label] = None, list(arrays)
            return
        self._discard_sent(wait=False)
        parcel = Parcel.of(self._world, [array for array in arrays if array is not None])
        shipment = Shipment(self._world, self._operation, [(peer, LETTERS, parcel)], []).post()
        notice = label, form_of(parcel.arrays), [array is not None for array in arrays]
        self._outbox.append((self._channel.isend(notice, peer, _NOTICE), shipment))

    def receive(self, peer: int, label: Hashable) -> list[Array]:
        """Wait for what a rank sends under a label."""
        self._poll()
        with self._lock:
            while (peer, label) not in self._inbox:
                self._fetch(
                    peer, self._world.comm.awaiting(self._operation, [peer], self._channel.mprobe, peer, _NOTICE)
                )
        shipment, arrays = self._inbox.pop((peer, label))
        if shipment:
            shipment.collect()
        return arrays

    def _poll(self) -> None:
        status = mpi().Status()
        with self._lock:
            while message := self._channel.improbe(tag=_NOTICE, status=status):
                self._fetch(status.source, message)

    def _fetch(self, peer: int, message: Any) -> None:
        label, form, present = message.recv()
        parcel = Parcel(self._world, form)
        shipment, arrays = Shipment(self._world, self._operation, [], [(peer, LETTERS, parcel)]), iter(parcel.arrays)
        self._inbox[peer, label] = shipment.post(), [next(arrays) if there else None for there in present]

    def _discard_sent(self, *, wait: bool) -> None:
        while self._outbox and (wait or self._outbox[0][1].poll()):
            notice, shipment = self._outbox.pop(0)
            shipment.collect()
            notice.Wait()
