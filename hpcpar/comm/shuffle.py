"""Send rows of arrays to whichever ranks should have them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from hpcpar.comm.library import mpi
from hpcpar.device.base import Array
from hpcpar.io.errors import InputError

if TYPE_CHECKING:
    from hpcpar.comm.world import World


def shuffle(world: World, destinations: Array, *arrays: Array) -> list[Array]:
    """See `World.shuffle`."""
    world._agree("shuffle", {"rows": [(array.shape[1:], array.dtype.str) for array in arrays]})
    ranks = world.to_host(destinations)
    fits = all(len(array) == len(ranks) for array in arrays) and bool(np.all((ranks >= 0) & (ranks < world.size)))
    if not world.min(fits):
        raise InputError(f"shuffle takes one destination, from 0 to {world.size - 1}, for each row of each array")
    ranks = ranks.astype(np.min_scalar_type(world.size))  # NumPy sorts small integers by radix
    leaving, coming = np.bincount(ranks, minlength=world.size), np.empty(world.size, np.int64)
    world.comm.Alltoall(leaving, coming)
    order = None if np.all(ranks[:-1] <= ranks[1:]) else np.argsort(ranks, kind="stable")
    return [_rows(world, array, order, leaving, coming) for array in arrays]


def _rows(world: World, array: Array, order: Array, leaving: Array, coming: Array) -> Array:
    xp = np if isinstance(array, np.ndarray) else world.xp
    outgoing = xp.ascontiguousarray(array) if order is None else array.take(xp.asarray(order), axis=0)
    if xp is not np and world._route[0] == "staged":
        return xp.asarray(_rows(world, world.to_host(outgoing), None, leaving, coming))
    incoming = xp.empty((int(coming.sum()), *array.shape[1:]), array.dtype)
    if width := math.prod(array.shape[1:]) * array.dtype.itemsize:
        row = mpi().BYTE.Create_contiguous(width).Commit()  # counting rows keeps the counts small
        world._backend.synchronize()
        world.comm.Alltoallv(
            [outgoing.ravel().view(np.uint8), leaving, row], [incoming.ravel().view(np.uint8), coming, row]
        )
        row.Free()
    return incoming
