"""Arrays whose rows are numbered on from rank to rank, so that each rank holds a run of them."""

from __future__ import annotations

from typing import Any

import numpy as np

import hpcpar as hp
from hpcpar.solvers.bundle.projection import Array


class Runs:
    """Where the rows are, when this rank has `count` of them. Making one, and all its methods, are collective.

    Attributes:
        first, count, total: the number of this rank's first row, how many it has, and how many all have.
    """

    def __init__(self, world: hp.World, count: int) -> None:
        self._world = world
        self._ends = np.cumsum(world.allgather(count))
        self.count = count
        self.first = int(self._ends[world.rank]) - count
        self.total = int(self._ends[-1])

    def send(self, numbers: Array, *values: Array) -> list[Array]:
        """Send a row of `values` to the holder of each of `numbers`, which gets its own index of it, and the row."""
        xp = np if isinstance(numbers, np.ndarray) else self._world.xp
        numbers, *arrived = self._world.shuffle(
            xp.searchsorted(xp.asarray(self._ends), numbers, "right"), numbers, *values
        )
        return [numbers - self.first, *arrived]

    def fetch(self, numbers: Array, run: Array) -> Array:
        """The rows with these ascending `numbers`, of the array of which this rank has the `run`; on the host."""
        if self._world.size == 1:
            return run[numbers]
        rows, askers = self.send(numbers, np.full(len(numbers), self._world.rank))
        return self._world.shuffle(askers, run[rows])[0]

    def shard(self, run: Array) -> hp.Shard:
        """This rank's `run`, for a checkpoint."""
        return hp.Shard(run, (self.first, *[0] * (run.ndim - 1)), (self.total, *run.shape[1:]))

    def restored(self, saved: Any, name: str, like: Array) -> Array:
        """This rank's run of the checkpoint's array `name`, which has the shape and type of `like`."""
        saved.fill(name, self.shard(run := np.empty_like(like)))
        return run


def equal_run(world: hp.World, values: Array) -> Array:
    """This rank's run of `values`, which all ranks have. Not collective."""
    return values[len(values) * world.rank // world.size : len(values) * (world.rank + 1) // world.size]


def joined(world: hp.World, run: Array) -> Array:
    """All ranks' runs, on every rank's host. Collective."""
    return np.concatenate(world.allgather(run))


def is_first_holder(world: hp.World, numbers: Array, total: int) -> Array:
    """For this rank's `numbers`, which are below `total`, whether no lower rank has them too. Collective."""
    holders = np.full(total, world.size, np.int32)
    holders[numbers] = world.rank
    return world.min(holders)[numbers] == world.rank
