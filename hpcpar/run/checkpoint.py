"""One checkpoint file. docs/checkpoints.md describes the format."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

import hpcpar
from hpcpar.core.agreement import together
from hpcpar.core.errors import InputError, RunError
from hpcpar.io.parallel import hdf5
from hpcpar.io.parallel.hdf5 import Block
from hpcpar.run import checksum

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

FORMAT = 1
AFRESH = "choose another folder, or start afresh with --overwrite (overwrite=True)"


class Damaged(RunError):
    """A checkpoint that is not whole. Raised on all ranks."""


def write(comm: Intracomm, path: Path, blocks: Mapping[str, Block], header: dict[str, Any]) -> None:
    """Write the arrays, and a header that gains their checksums. Collective and atomic."""
    totals = np.array([[checksum.of(block), block.values.size] for block in blocks.values()], np.uint64).reshape(-1, 2)
    comm.Allreduce(totals.copy(), totals)
    arrays = {}
    for (name, block), (total, size) in zip(blocks.items(), totals.tolist(), strict=True):
        if size != math.prod(block.shape):
            raise InputError(f"the shards of {name!r} hold {size} values, which do not cover its shape {block.shape}")
        arrays[name] = {"shape": block.shape, "dtype": block.values.dtype.name, "checksum": total}
    text = json.dumps({"format": FORMAT, "hpcpar": hpcpar.__version__, **header, "arrays": arrays}).encode()

    def describe(file: h5py.File) -> None:
        file["header"] = np.bytes_(text)
        file.attrs.update(format=FORMAT, step=header["step"], header_sha256=np.bytes_(hashlib.sha256(text).hexdigest()))

    hdf5.write(comm, path, {f"state/{name}": block for name, block in blocks.items()}, describe=describe)


class Checkpoint:
    """A file whose header is whole. Opening it is collective."""

    def __init__(self, comm: Intracomm, path: Path) -> None:
        self._comm = comm
        self._path = path
        header = None
        with together(comm, f"read {path}"):
            if comm.rank == 0:
                header = _header(path)
        self.header: dict[str, Any] = comm.bcast(header)
        self.small: dict[str, Any] = self.header["values"]
        self.arrays: dict[str, Any] = self.header["arrays"]

    def layout(self, name: str) -> tuple[tuple[int, ...], str]:
        """An array's shape and type."""
        if name not in self.arrays:
            raise InputError(f"{self._path} has no {name!r} of this kind: it was made with another state; {AFRESH}")
        return tuple(self.arrays[name]["shape"]), self.arrays[name]["dtype"]

    def read(self, name: str, block: Block, *, replicated: bool) -> None:
        """Fill a block, and verify what was read. Collective."""
        shape, dtype = self.layout(name)
        if (shape, dtype) != (block.shape, block.values.dtype.name):
            now = f"{block.values.dtype.name} {block.shape}"
            raise InputError(f"{name!r} was {dtype} {shape} in {self._path}, and is now {now}; {AFRESH}")
        try:
            hdf5.read(self._comm, self._path, f"state/{name}", block)
        except InputError as error:
            raise Damaged(str(error)) from error
        total = checksum.of(block)
        size = block.values.size
        if not replicated:
            total = self._comm.allreduce(total) % checksum.MODULUS
            size = self._comm.allreduce(size)
        if size != math.prod(shape):
            raise InputError(f"the shards that restore {name!r} do not cover its shape {shape} exactly once")
        if self._comm.allreduce(total != self.arrays[name]["checksum"]):
            raise Damaged(f"the checksum of {name!r} is wrong")

    def read_reshaped(self, name: str, block: Block) -> None:
        """As `read`, into another shape. A checksum depends on the shape, so it is verified by a reading of its own."""
        shape, _ = self.layout(name)
        start, stop = (shape[0] * rank // self._comm.size for rank in (self._comm.rank, self._comm.rank + 1))
        rows = np.empty((stop - start, *shape[1:]), block.values.dtype)
        self.read(name, Block(shape, (start,) + (0,) * len(shape[1:]), rows), replicated=False)
        hdf5.read(self._comm, self._path, f"state/{name}", block, reshape=True)


def _header(path: Path) -> dict[str, Any]:
    path.open("rb").close()  # a file that may not be read is not therefore damaged
    try:
        with hdf5.open_for_reading(path) as file:
            if (version := file.attrs["format"]) <= FORMAT:
                text = bytes(file["header"][()])
                digest = bytes(file.attrs["header_sha256"])
    except InputError as error:
        raise Damaged(str(error)) from error
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this hpcpar reads up to {FORMAT}; upgrade it")
    if hashlib.sha256(text).hexdigest().encode() != digest:
        raise Damaged("the checksum of its header is wrong")
    header: dict[str, Any] = json.loads(text)
    return header
