"""Send whole arrays, several packed into one contiguous message.

Rings, trees, pipelines and gradient reductions use this. A `Buffer` holds the arrays, and a `BufferTransfer` is one
round of sends and receives, on either device. `asynchronous_progress` keeps large messages moving behind computation.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeAlias

import numpy as np

from hpcpar.comm.library import mpi
from hpcpar.comm.transport import Transfer
from hpcpar.comm.world import World
from hpcpar.core.arrays import Array
from hpcpar.core.errors import InputError
from hpcpar.device.base import Device

Signature: TypeAlias = tuple[tuple[tuple[int, ...], np.dtype[Any]], ...]
"""The shape and type of each of several arrays."""

_LINE = 64
_FIRST_TAG = 1 << 10
"""Above those of the halo exchange, which shares the channel."""
POINT_TO_POINT_TAG = 1 << 10
GRADIENTS_TAG = (1 << 10) + 1
IN_PLACE_TAGS = range(17 << 10, 30 << 10)
"""For the messages that travel outside a ring's rounds."""
_EAGER_BYTES = 1 << 16
"""Smaller messages go out as they are posted."""
_POLL_SECONDS = 1e-3

_in_flight: set[BufferTransfer] = set()
"""After an error MPI may still read and write their buffers, so they stay here."""


def signature_of(arrays: Sequence[Array]) -> Signature:
    """The arrays' shapes and types."""
    return tuple((array.shape, array.dtype) for array in arrays)


def _offsets(signature: Signature) -> list[int]:
    sizes = (-(-math.prod(shape) * dtype.itemsize // _LINE) * _LINE for shape, dtype in signature)
    return [0, *itertools.accumulate(sizes)]


def size_of(signature: Signature) -> int:
    """The bytes of a buffer's message."""
    return _offsets(signature)[-1]


def check_arrays(world: World, name: str, arrays: Any) -> None:
    """Refuse anything but a list or tuple of the device's arrays of numbers."""
    if not isinstance(arrays, list | tuple) or not all(isinstance(array, world.xp.ndarray) for array in arrays):
        raise InputError(f"{name} must be a list or tuple of {world.xp.__name__} arrays")
    if any(array.dtype.hasobject for array in arrays):
        raise InputError(f"{name} holds Python objects, which cannot travel; give arrays of numbers")


class Buffer:
    """Arrays of zeros, which lie end to end in `words`."""

    def __init__(self, world: World, signature: Signature) -> None:
        offsets = _offsets(signature)
        memory = world.zeros((offsets[-1],), np.uint8)
        self.words = memory.view(np.uint64)  # some libraries count a message's elements in 32 bits
        self.arrays = tuple(
            memory[start : start + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
            for start, (shape, dtype) in zip(offsets, signature, strict=False)
        )

    @classmethod
    def of(cls, world: World, arrays: Sequence[Array]) -> Self:
        """A copy of the arrays."""
        buffer = cls(world, signature_of(arrays))
        for copy, array in zip(buffer.arrays, arrays, strict=True):
            copy[...] = array
        return buffer

    @classmethod
    def around(cls, array: Array) -> Self:
        """A flat array of float32 or float64 itself, with no copy."""
        buffer = cls.__new__(cls)
        buffer.words = array
        buffer.arrays = (array,)
        return buffer


Message: TypeAlias = tuple[int, int, Buffer]
"""A peer, a small number that tells apart the messages between two ranks, and what travels."""


class BufferTransfer(Transfer):
    """One round of buffers, by the halo exchange's route. They need no packing."""

    def __init__(self, world: World, operation: str, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        super().__init__(world, operation)
        device: Any = world._backend
        self._device = device
        staged = world._is_staged
        self._incoming: list[tuple[Array, Array]] = []
        self._outgoing: list[tuple[Array, Array]] = []
        """For each message, its words and where MPI finds them."""
        self._peers: list[int] = []
        for post, messages, buffers in (
            (self._channel.Recv_init, receives, self._incoming),
            (self._channel.Send_init, sends, self._outgoing),
        ):
            for peer, tag, buffer in messages:
                words = buffer.words
                if size := words.size:
                    buffers.append((words, device.pinned(size, words.dtype) if staged else words))
                    self._requests.append(post(buffers[-1][1], peer, _FIRST_TAG + tag))
                    self._peers.append(peer)

    def post(self) -> Self:
        """Start the messages."""
        if self._requests:
            for words, seen_by_mpi in self._outgoing:
                if seen_by_mpi is not words:
                    self._device.download(seen_by_mpi, words)
            self._device.synchronize()  # MPI knows nothing of streams
            _in_flight.add(self)
            self.begin((), ())
        return self

    def wait(self) -> None:
        """Wait for the posted messages. Only their peers take part."""
        for peer, request in zip(self._peers, self._requests, strict=True):
            if not request.Test():
                self._comm.awaiting(self._operation, [peer], request.Wait)
        self._unload()

    def exchange(self, meanwhile: Callable[[], None] | None = None) -> None:
        """Send and receive, and call `meanwhile` while the messages are under way. Collective, also when empty."""
        self.post()
        if meanwhile is not None:
            large = sum(words.nbytes for words, _ in self._incoming + self._outgoing) >= _EAGER_BYTES
            with asynchronous_progress(self._device, self.poll) if large else contextlib.nullcontext():
                meanwhile()
        self.end(())
        self._unload()

    def _unload(self) -> None:
        _in_flight.discard(self)
        for words, pinned in self._incoming:
            if pinned is not words:
                self._device.upload(words, pinned)


@contextlib.contextmanager
def asynchronous_progress(device: Device, poll: Callable[[], bool | None]) -> Iterator[None]:
    """Most libraries move a large message only inside a call, so a thread calls `poll`, until True, while a CPU works.

    A GPU's work only gets queued, and runs while this rank waits for messages.
    """
    if device.name == "gpu" or mpi().Query_thread() != mpi().THREAD_MULTIPLE:
        yield
        return
    done = threading.Event()

    def keep_polling() -> None:
        while not poll() and not done.wait(_POLL_SECONDS):
            pass

    with ThreadPoolExecutor(1, "hpcpar progress") as pool:
        polling = pool.submit(keep_polling)
        try:
            yield
        finally:
            done.set()
        polling.result()
