"""`hp.Particles`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcpar.comm.world import World
from hpcpar.device.base import Array
from hpcpar.io.box import Box
from hpcpar.io.errors import InputError
from hpcpar.io.shard import Shard
from hpcpar.io.together import together
from hpcpar.particles import bisection, ghosts
from hpcpar.particles.ghosts import Ghosts


class Particles:
    """Points in a `Box`, divided among the ranks, with arrays attached. Making them, and all methods, are collective.

    Each rank gives any number of (n, 3) `positions`, or none, and `arrays` with a row for each; they are copied to
    the device. `positions` (float64), `ids` and the dict `arrays` then hold the rank's own points, and are yours
    to change. `ids` number the points as they were given, rank 0's first, and follow them from rank to rank.
    """

    def __init__(self, world: World, box: Box, positions: Any, arrays: Mapping[str, Any] | None = None) -> None:
        self.world, self.box = world, box
        self.positions = world.xp.asarray(positions).astype(np.float64, order="C")
        if not self.positions.size:
            self.positions = self.positions.reshape(0, 3)
        self.arrays: dict[str, Array] = {name: world.xp.asarray(array).copy() for name, array in (arrays or {}).items()}
        self.ids = world.xp.arange(len(self)) + sum(world.comm.allgather(len(self))[: world.rank])
        self._cuts: bisection.Cuts | None = None
        self._check()

    def __len__(self) -> int:
        return len(self.positions)

    def _check(self, **amounts: Array) -> None:
        """Raise on all ranks unless all hold sound arrays, and `amounts` that are finite and not negative."""
        xp = self.world.xp
        rows = {name: (array.shape[1:], array.dtype.name) for name, array in self.arrays.items()}
        self.world._agree("particles", {"box": repr(self.box), "arrays": rows})
        with together(self.world.comm, "use the particles"):
            if self.positions.shape[1:] != (3,):
                raise InputError(f"positions must have the shape (n, 3), not {self.positions.shape}")
            for name, array in {**self.arrays, "ids": self.ids}.items():
                if array.shape[:1] != (len(self),):
                    raise InputError(f"{name!r} has the shape {array.shape}, but there are {len(self)} positions")
            if not (finite := xp.isfinite(self.positions)).all():
                raise InputError(f"the position of point {self.ids[~finite.all(axis=1)][0].item()} is not finite")
            for name, values in amounts.items():
                if values.shape not in ((), (len(self),)) or not (xp.isfinite(values) & (values >= 0)).all():
                    raise InputError(f"{name} must be finite and not negative: one number, or one for each point")

    def balance(self, weights: Any = 1.0) -> None:
        """Cut space anew, by recursive bisection, so that the ranks' sums of `weights` are equal; and `migrate`."""
        weights = self.world.xp.asarray(weights, np.float64)
        self._check(weights=weights)
        self.box.wrap(self.positions)
        self._cuts, owners = bisection.bisect(self.world, self.positions, weights + self.world.xp.zeros(len(self)))
        self._send(owners)

    def migrate(self) -> None:
        """Wrap the points into the box's periodic sides, and move each to the rank whose part of space holds it.

        If space has not been cut yet, this is `balance`. Points beyond a wall go to the nearest part.
        """
        if self._cuts is None:
            return self.balance()
        self._check()
        self.box.wrap(self.positions)
        self._send(bisection.owners(self.world.xp, self._cuts, self.positions))

    def _send(self, owners: Array) -> None:
        if self.world.size > 1:
            self.positions, self.ids, *moved = self.world.shuffle(
                owners, self.positions, self.ids, *self.arrays.values()
            )
            self.arrays.update(zip(self.arrays, moved, strict=True))

    def ghosts(self, radius: Any, *, limit: int | None = None, images: bool = True) -> Ghosts:
        """Copies of all other points and periodic images within `radius`, one number or one each, of an owned point.

        Each comes once. With `limit`, a point goes without those of any rank that has more than so many for it, and
        is then False in `served`. Without `images`, only other ranks' points come, each once and where it is.
        """
        radii = self.world.xp.asarray(radius, np.float64)
        self._check(radius=radii)
        self.world._agree("ghosts", {"limit": limit, "images": images})
        return ghosts.fetch(self, radii + self.world.xp.zeros(len(self)), limit, images)

    def checkpoint(self) -> dict[str, Any]:
        """What a `Run` stores."""
        self._check()
        counts = self.world.comm.allgather(len(self))
        cuts = self._cuts and [column.tolist() for column in self._cuts]
        return {"counts": counts, "cuts": cuts, **self._shards(sum(counts[: self.world.rank]), sum(counts))}

    def _shards(self, first: int, total: int) -> dict[str, Shard]:
        columns = {"positions": self.positions, "ids": self.ids} | {f"arrays.{k}": v for k, v in self.arrays.items()}
        return {k: Shard(v, (first, *[0] * (v.ndim - 1)), (total, *v.shape[1:])) for k, v in columns.items()}

    def restore(self, saved: Any) -> None:
        """Take the stored points: as they were divided, or on another number of ranks, balanced anew."""
        world, counts, cuts = self.world, saved["counts"], saved["cuts"]
        if not (alike := len(counts) == world.size):
            counts = np.diff(np.arange(world.size + 1) * sum(counts) // world.size).tolist()

        def resized(array: Array) -> Array:
            return world.xp.empty((counts[world.rank], *array.shape[1:]), array.dtype)

        self.positions, self.ids = resized(self.positions), resized(self.ids)
        self.arrays.update({name: resized(array) for name, array in self.arrays.items()})
        for name, shard in self._shards(sum(counts[: world.rank]), sum(counts)).items():
            saved.fill(name, shard)
        self._cuts = bisection.Cuts(*map(np.array, cuts)) if cuts and alike else None
        if cuts and not alike:
            # The points are not wrapped, so that the run goes on from the very positions that it stored.
            self._cuts, owners = bisection.bisect(world, self.positions, world.xp.ones(len(self)))
            self._send(owners)
