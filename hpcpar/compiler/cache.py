"""A disk cache of compiled CPU code that any number of ranks can share.

Numba's own cache keeps an index for each function, which ranks that compile different signatures at once
corrupt. Here each entry is one file, named by a digest of all that went into it, checksummed, and put in place
by a rename. A folder that cannot be written costs only the time to compile.

Of a node's processes that miss the same entry, one compiles it, and the others wait and load it.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import os
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import llvmlite
import numba
import numpy as np

from hpcpar.core import clock

_LONGEST_WAIT = 600.0
"""Seconds. The process that compiles may have been suspended."""


def folder() -> Path:
    """`HPCPAR_CACHE`, or else hpcpar's folder in the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hpcpar")
    return Path(os.path.expanduser(os.environ.get("HPCPAR_CACHE") or default))  # noqa: PTH111 (never raises)


@functools.cache
def _toolchain() -> bytes:
    digest = hashlib.sha256(repr((sys.version, numba.__version__, llvmlite.__version__, np.__version__)).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.digest()


class Entry:
    """The place in the cache of the code that `key` describes."""

    def __init__(self, key: str) -> None:
        self._path = folder() / hashlib.sha256(_toolchain() + key.encode()).hexdigest()

    def read(self) -> bytes | None:
        """Its contents, or None if it is absent or damaged."""
        try:
            stored = self._path.read_bytes()
        except OSError:
            return None
        checksum = stored[:32]
        contents = stored[32:]
        return contents if hashlib.sha256(contents).digest() == checksum else None

    def write(self, contents: bytes) -> None:
        """Store it, if the folder can be written."""
        partial = self._path.with_suffix(f".{uuid.uuid4().hex}")
        with contextlib.suppress(OSError):
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                partial.write_bytes(hashlib.sha256(contents).digest() + contents)
                partial.replace(self._path)
            finally:
                partial.unlink(missing_ok=True)

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the node's lock on this entry during the block; or, if another process has it, first wait for that one.

        The lock is a name in Linux's abstract socket namespace, which is bound but never listened on. It needs no file
        locks, and vanishes with its process. A process that has waited does not take it: if there is still no entry,
        the cache cannot be written, and the processes had better compile side by side.
        """
        clock.note_compiling()
        name = b"\0hpcpar-" + hashlib.sha256(f"{os.getuid()} {self._path.absolute()}".encode()).hexdigest().encode()
        deadline = time.monotonic() + _LONGEST_WAIT
        with socket.socket(socket.AF_UNIX) as lock:
            has_waited = False
            while _is_taken(lock, name) and time.monotonic() < deadline:
                has_waited = True
                time.sleep(0.02)
            if has_waited:
                lock.close()
            yield


def _is_taken(lock: socket.socket, name: bytes) -> bool:
    """Try to bind the name. On a system without such names, nobody holds it."""
    try:
        lock.bind(name)
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False
