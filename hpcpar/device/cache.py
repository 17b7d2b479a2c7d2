"""A disk cache of compiled CPU code that any number of ranks can share.

Numba's own cache keeps an index for each function, which ranks that compile different signatures at once
corrupt. Here each entry is one file, named by a digest of all that went into it, checksummed, and put in place
by a rename. It needs no lock, and a folder that cannot be written costs only the time to compile.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import uuid
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import serialize
from numba.core.compiler import CompileResult


def folder() -> Path:
    """`HPCPAR_CACHE`, or else hpcpar's folder in the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hpcpar")
    return Path(os.path.expanduser(os.environ.get("HPCPAR_CACHE") or default))  # noqa: PTH111 (never raises)


@functools.cache
def _toolchain() -> bytes:
    digest = hashlib.sha256(repr((sys.version, numba.__version__, np.__version__)).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.digest()


class DiskCache:
    """Stands in for the cache of the Numba dispatcher whose function is named, digest included, `name`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.cache_path = str(folder())

    def _path(self, signature: Any, codegen: Any) -> Path:
        key = repr((self._name, [_describe(t) for t in signature], codegen.magic_tuple()))
        return Path(self.cache_path, hashlib.sha256(_toolchain() + key.encode()).hexdigest())

    def load_overload(self, signature: Any, context: Any) -> Any:
        """The compiled function, or None if it is absent or damaged."""
        try:
            entry = self._path(signature, context.codegen()).read_bytes()
        except OSError:
            return None
        checksum, payload = entry[:32], entry[32:]
        if hashlib.sha256(payload).digest() != checksum:
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        """Store a compiled function, unless it holds addresses that only this process can use."""
        if result.library.has_dynamic_globals:
            return
        payload = serialize.dumps(result._reduce())
        path = self._path(signature, result.codegen)
        partial = path.with_suffix(f".{uuid.uuid4().hex}")
        with contextlib.suppress(OSError):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                partial.write_bytes(hashlib.sha256(payload).digest() + payload)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)


def _describe(type_: Any) -> Any:
    """A Numba type in full: its own name leaves out the order of a named tuple's fields."""
    if isinstance(type_, numba.types.BaseTuple):
        return str(type_), getattr(type_, "fields", None), [_describe(member) for member in type_]
    return str(type_)
