"""Arrays that travel whole, several to a message."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from hpcpar.comm.library import mpi
from hpcpar.comm.transport import Transfer
from hpcpar.device.base import Array
from hpcpar.io.errors import InputError

if TYPE_CHECKING:
    from hpcpar.comm.world import World

Form: TypeAlias = tuple[tuple[tuple[int, ...], np.dtype[Any]], ...]
"""The shape and type of each of several arrays."""

_LINE = 64
_FIRST_TAG = 1 << 10
"""Above those of the halo exchange, which shares the channel."""
_NUDGED_BYTES = 1 << 16
"""Smaller messages go out as they are posted."""
_NUDGE_SECONDS = 1e-3

_abandoned: list[Shipment] = []


def form_of(arrays: Sequence[Array]) -> Form:
    """The arrays' shapes and types."""
    return tuple((array.shape, array.dtype) for array in arrays)


def _offsets(form: Form) -> list[int]:
    sizes = (-(-math.prod(shape) * dtype.itemsize // _LINE) * _LINE for shape, dtype in form)
    return [0, *itertools.accumulate(sizes)]


def size_of(form: Form) -> int:
    """The bytes of a parcel's message."""
    return _offsets(form)[-1]


def check_arrays(world: World, name: str, arrays: Any) -> None:
    """Refuse anything but a list or tuple of the device's arrays of numbers."""
    if not isinstance(arrays, list | tuple) or not all(isinstance(array, world.xp.ndarray) for array in arrays):
        raise InputError(f"{name} must be a list or tuple of {world.xp.__name__} arrays")
    if any(array.dtype.hasobject for array in arrays):
        raise InputError(f"{name} holds Python objects, which cannot travel; give arrays of numbers")


class Parcel:
    """Arrays of zeros, which lie end to end in `words`."""

    def __init__(self, world: World, form: Form) -> None:
        offsets = _offsets(form)
        memory = world._backend.zeros((offsets[-1],), np.uint8)
        self.words = memory.view(np.uint64)  # some libraries count a message's elements in 32 bits
        self.arrays = tuple(
            memory[start : start + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
            for start, (shape, dtype) in zip(offsets, form, strict=False)
        )

    @classmethod
    def of(cls, world: World, arrays: Sequence[Array]) -> Self:
        """A copy of the arrays."""
        parcel = cls(world, form_of(arrays))
        for copy, array in zip(parcel.arrays, arrays, strict=True):
            copy[...] = array
        return parcel


Message: TypeAlias = tuple[int, int, Parcel]
"""A peer, a small number that tells apart the messages between two ranks, and what travels."""


class Shipment(Transfer):
    """One round of parcels, by the halo exchange's route. They need no packing. Every rank makes one, if empty."""

    def __init__(self, world: World, operation: str, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        super().__init__(world, operation)
        device: Any = world._backend
        self._device = device
        staged = world.device == "gpu" and world._route[0] == "staged"
        self._incoming: list[tuple[Array, Array]] = []
        self._outgoing: list[tuple[Array, Array]] = []
        """For each message, its words and where MPI finds them."""
        for post, messages, buffers in (
            (self._channel.Recv_init, receives, self._incoming),
            (self._channel.Send_init, sends, self._outgoing),
        ):
            for peer, tag, parcel in messages:
                if size := parcel.words.size:
                    buffers.append((parcel.words, device.pinned(size, np.uint64) if staged else parcel.words))
                    self._requests.append(post(buffers[-1][1], peer, _FIRST_TAG + tag))

    def deliver(self, meanwhile: Callable[[], None] | None = None) -> None:
        """Send and receive, and call `meanwhile` while the messages are under way. Collective."""
        if self._requests:
            for words, seen_by_mpi in self._outgoing:
                if seen_by_mpi is not words:
                    self._device.download(seen_by_mpi, words)
            self._device.synchronize()  # MPI knows nothing of streams
            self.start((), ())
        try:
            if meanwhile is not None:
                self._overlap(meanwhile)
            self.finish(())
        except BaseException:
            _abandoned.append(self)  # MPI may still read and write its buffers
            raise
        if uploads := [(words, pinned) for words, pinned in self._incoming if pinned is not words]:
            for words, pinned in uploads:
                self._device.upload(words, pinned)
            self._device.synchronize()  # the pinned memory goes back to its pool

    def _overlap(self, work: Callable[[], None]) -> None:
        """Most libraries move a large message only inside a call, so a thread makes calls while a CPU works.

        A GPU's work only gets queued, and runs while `finish` waits.
        """
        size = sum(words.nbytes for words, _ in self._incoming + self._outgoing)
        if size < _NUDGED_BYTES or self._device.name == "gpu" or mpi().Query_thread() != mpi().THREAD_MULTIPLE:
            work()
            return
        done = threading.Event()

        def nudge() -> None:
            while not self.poll() and not done.wait(_NUDGE_SECONDS):
                pass

        thread = threading.Thread(target=nudge, name="hpcpar progress", daemon=True)
        thread.start()
        try:
            work()
        finally:
            done.set()
            thread.join()
