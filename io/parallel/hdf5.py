"""Ordinary HDF5 files in global order, written and read by all ranks.

No parallel build of HDF5 is needed. Rank 0 lays the file out with contiguous datasets and tells the others where
each begins; from there on they are plain `arrays` at known offsets.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import math
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpcpar.core import clock
from hpcpar.core.agreement import Ranks, communicator, together
from hpcpar.core.datatypes import converted
from hpcpar.core.errors import InputError
from hpcpar.io.parallel import arrays
from hpcpar.io.parallel.arrays import Block as Block
from hpcpar.io.parallel.arrays import SharedFile
from hpcpar.io.parallel.arrays import slabs as slabs
from hpcpar.io.parallel.atomic import replacing_together
from hpcpar.io.parallel.filesystem import check_same

_METADATA_BYTES = 1 << 17
_BACKGROUND = "hpcpar files"

_background: Future[None] | None = None


def in_background(work: Callable[..., None], *args: Any) -> Future[None]:
    """Run `work`, which writes files on a communicator of its own, on another thread."""
    global _background
    wait_for_background()
    pool = ThreadPoolExecutor(1, _BACKGROUND)
    _background = pool.submit(work, *args)
    pool.shutdown(wait=False)
    return _background


def wait_for_background() -> None:
    """Wait for the work in the background. So the ranks write one file at a time, and in one order."""
    if _background and not threading.current_thread().name.startswith(_BACKGROUND):
        futures.wait([_background])


@clock.span("file", "write HDF5")
def write(
    comm: Ranks,
    path: Path,
    blocks: Mapping[str, Block],
    *,
    keep: bool = False,
    describe: Callable[[h5py.File], None] | None = None,
) -> None:
    """Write a dataset for each name. Collective; on failure all ranks raise, and `path` is as it was.

    `keep` carries over whatever else an existing file holds. `describe` runs on rank 0, to add small things.
    """
    with writing(comm, path, blocks, keep=keep, describe=describe):
        pass


@contextlib.contextmanager
def writing(
    comm: Ranks,
    path: Path,
    blocks: Mapping[str, Block],
    *,
    keep: bool = False,
    describe: Callable[[h5py.File], None] | None = None,
) -> Iterator[Callable[[str, Block], None]]:
    """As `write`, with a collective function of a name and a block, which writes more of that dataset."""
    wait_for_background()
    comm = communicator(comm)
    if not all(isinstance(name, str) and name.strip("/.") for name in blocks):
        raise InputError(f"each dataset of {path} needs a name, unlike in {list(blocks)}")
    offsets: dict[str, int] = {}

    def create(partial: Path) -> None:
        if keep and path.exists() and path.stat().st_size:
            if not h5py.is_hdf5(path):
                raise InputError(f"{path} exists and is no HDF5 file; remove it, or choose another name")
            shutil.copy(path, partial)
        offsets.update(_lay_out(partial, blocks, describe))

    with replacing_together(comm, path, create) as partial:
        file = SharedFile(partial, writing=True)
        shared = comm.bcast(offsets)
        for name, offset in shared.items():
            arrays.write(comm, file, offset, blocks[name])
        yield lambda name, block: arrays.write(comm, file, shared[name], block)
        with together(comm, f"write {path}"):
            file.close()


def _lay_out(path: Path, blocks: Mapping[str, Block], describe: Callable[[h5py.File], None] | None) -> dict[str, int]:
    # HDF5 cannot close a file on a full disk, so room for its own small writes is tried first.
    probe = path.with_suffix(".probe")
    try:
        probe.write_bytes(bytes(_METADATA_BYTES))
    finally:
        probe.unlink(missing_ok=True)
    # From version 1.8 on, HDF5's own records have checksums.
    with h5py.File(path, "a", locking=False, track_order=True, libver="v108") as file:
        for name, block in blocks.items():
            if isinstance(file.get(name), h5py.Group):
                raise InputError(f"{name!r} names a group in the file, and a dataset will not replace it")
            if name in file:
                del file[name]
            early = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            file.create_dataset(name, block.shape, block.values.dtype, dcpl=early, fill_time="never")
        if describe:
            describe(file)
        offsets = {name: file[name].id.get_offset() or 0 for name in blocks}
    with path.open("r+b") as raw:
        _reserve(raw.fileno(), path.stat().st_size)
        os.fsync(raw.fileno())
        arrays.start_writeback(raw.fileno(), 0, 0)  # a cached page of the header must not overwrite data beside it
    return offsets


def _reserve(descriptor: int, size: int) -> None:
    """Claim a file's blocks, where the file system can. `os.posix_fallocate` would otherwise write to each one."""
    libc = ctypes.CDLL(None, use_errno=True)
    failed = hasattr(libc, "fallocate") and libc.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))
    if failed and (number := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        raise OSError(number, os.strerror(number))


@contextlib.contextmanager
def open_for_reading(path: Path) -> Iterator[h5py.File]:
    """The file, on this rank alone; `InputError` if it is missing or damaged."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, KeyError, RuntimeError) as error:  # all three are h5py's words for a damaged file
        number = getattr(error, "errno", None)
        raise InputError(f"cannot read {path} as HDF5: {os.strerror(number) if number else error}") from error


@clock.span("file", "read HDF5")
def read(comm: Ranks, path: Path, name: str, block: Block, *, reshape: bool = False) -> None:
    """Fill each rank's block from a dataset of the block's global shape. Collective.

    With `reshape`, a contiguous dataset of the block's type may have any shape of that size.
    """
    wait_for_background()
    comm = communicator(comm)
    check_same(comm, [path])
    doing = f"read {path}"
    offset = None
    dtype = block.values.dtype
    with together(comm, doing):
        if comm.rank == 0:
            with open_for_reading(path) as file:
                if not isinstance(dataset := file.get(name), h5py.Dataset):
                    raise InputError(f"{path} has no dataset {name!r}; it holds {', '.join(file) or 'nothing'}")
                if not np.can_cast(dataset.dtype, dtype, "same_kind"):
                    raise InputError(f"{name!r} in {path} holds {dataset.dtype}, which does not fit {dtype}")
                is_stored = dataset.file == file and dataset.id.get_storage_size() == dataset.nbytes
                offset = dataset.id.get_offset() if is_stored and dataset.dtype == dtype else None
                can_reshape = reshape and offset is not None and dataset.size == math.prod(block.shape)
                if dataset.shape != block.shape and not can_reshape:
                    raise InputError(f"{name!r} in {path} has the shape {dataset.shape}, not {block.shape}")
    if (offset := comm.bcast(offset)) is not None:
        shared = SharedFile(path, writing=False)
        arrays.read(comm, shared, offset, block)
        with together(comm, doing):
            shared.close()
        return
    with together(comm, doing), open_for_reading(path) as file:  # chunked, never written, or of another type
        for slab in slabs(block.values.shape, dtype.itemsize):
            window = tuple(slice(lo + s.start, lo + s.stop) for lo, s in zip(block.start, slab, strict=True))
            block.values[slab] = block.from_host(converted(file[name][window], dtype, f"{name!r} in {path}"))
