"""Make a file operation succeed or fail on all ranks alike."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from hpcpar.io.errors import InputError, RunError

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


@contextlib.contextmanager
def together(comm: Intracomm, doing: str) -> Iterator[None]:
    """Collective. If the block meets bad input or a failing file system on any rank, raise one error on all.

    The block must hold no collective call after anything that can fail. `doing` completes "cannot ...".
    """
    error: Exception | None = None
    try:
        yield
    except (InputError, RunError) as caught:
        error = caught
    except (OSError, RuntimeError) as caught:  # h5py and MPI raise RuntimeError too
        number = getattr(caught, "errno", None)
        reason = os.strerror(number) if number else str(caught).splitlines()[0]
        error = RunError(f"cannot {doing}: {reason}" + f" (on rank {comm.rank})" * (comm.rank > 0))
        error.__cause__ = caught
    first = comm.allreduce(comm.rank if error else comm.size, op=min)
    if first < comm.size:
        shared = comm.bcast(error, first)
        raise error if error and comm.rank == first else shared


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """On one rank: a temporary name that takes the place of `path` if the block succeeds."""
    partial = path.with_name(f".partial.{path.name}")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
