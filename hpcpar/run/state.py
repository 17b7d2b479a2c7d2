"""What a Run's state may hold, and how each kind goes into a checkpoint and comes back."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcpar.comm import reductions
from hpcpar.comm.world import World
from hpcpar.core.errors import InputError
from hpcpar.core.shard import Shard
from hpcpar.grid.field import Field
from hpcpar.io.parallel.hdf5 import Block
from hpcpar.run import checksum, values

if TYPE_CHECKING:
    from hpcpar.run.checkpoint import Checkpoint


def _is_array(world: World, item: Any) -> bool:
    return isinstance(item, np.ndarray | world.xp.ndarray)


def _block(world: World, item: Any, name: str) -> Block:
    if isinstance(item, Field):
        reductions.require_same_fields(world.comm, item._identity)
        return item._block()
    if not isinstance(item, Shard):
        item = item if item.ndim else item.reshape(1)
        item = Shard(item, [0] * item.ndim, item.shape)
    if item.values.dtype.char not in "?bhilqBHILQefdFD":
        raise InputError(f"the state {name!r} is an array of {item.values.dtype}; a checkpoint takes arrays of numbers")
    from_host = np.asarray if isinstance(item.values, np.ndarray) else world.xp.asarray
    block = Block(tuple(map(int, item.shape)), tuple(map(int, item.start)), item.values, world.to_host, from_host)
    if not all(0 <= lo <= hi <= n for (lo, hi), n in zip(block.box, block.shape, strict=True)):
        raise InputError(f"the shard {name!r} covers {block.box}, which is outside its shape {block.shape}")
    return block


def flatten(world: World, state: Mapping[str, Any], prefix: str = "") -> tuple[dict[str, Block], dict[str, Any]]:
    """What this rank writes of each array, and the encoded small values, by their paths. Collective."""
    blocks: dict[str, Block] = {}
    small: dict[str, Any] = {}
    for key, item in state.items():
        if not isinstance(key, str) or "/" in key or key in ("", "."):
            raise InputError(f"a state's names are text without a slash, which {key!r} is not")
        name = prefix + key
        if hasattr(item, "checkpoint"):
            inner_blocks, inner_small = flatten(world, item.checkpoint(), f"{name}/")
            blocks |= inner_blocks
            small |= inner_small
        elif isinstance(item, Field | Shard):
            blocks[name] = _block(world, item, name)
        elif _is_array(world, item):
            whole = _block(world, item, name)
            if world.size > 1 and not reductions.all_equal(world.comm, checksum.of(whole) // 2):
                raise InputError(f"the array {name!r} differs between ranks; put a Field or an hp.Shard in the state")
            blocks[name] = whole._replace(values=whole.values[:0]) if world.rank else whole
        else:
            small[name] = values.encode(item, name)
    return blocks, small


class Saved:
    """A checkpoint, or one object's part of it, as `restore(saved)` sees it. Reading arrays is collective."""

    def __init__(self, world: World, checkpoint: Checkpoint, prefix: str = "") -> None:
        self._world = world
        self._checkpoint = checkpoint
        self._prefix = prefix

    def __getitem__(self, name: str) -> Any:
        """A small value, or a whole array in NumPy on every rank."""
        if (path := self._prefix + name) in self._checkpoint.small:
            return values.decode(self._checkpoint.small[path])
        whole = np.empty(*self._checkpoint.layout(path))
        self.fill(name, whole)
        return whole

    def __contains__(self, name: str) -> bool:
        """Whether it holds a value or an array of this name, which an older release may not have saved."""
        return self._prefix + name in self._checkpoint.small or self._prefix + name in self._checkpoint.arrays

    def part(self, name: str) -> Saved:
        """What was saved of the object `name`, for that object's own `restore`."""
        return Saved(self._world, self._checkpoint, f"{self._prefix}{name}/")

    def shape(self, name: str) -> tuple[int, ...]:
        """An array's global shape."""
        return self._checkpoint.layout(self._prefix + name)[0]

    def fill(self, name: str, target: Any, *, reshape: bool = False) -> None:
        """Read an array into a Field, a Shard, or an array that every rank holds whole.

        With `reshape`, it may have been saved in another shape of the same size. Its elements are taken in C order.
        """
        block = _block(self._world, target, name)
        if reshape and self.shape(name) != block.shape and math.prod(self.shape(name)) == math.prod(block.shape):
            self._checkpoint.read_reshaped(self._prefix + name, block)
        else:
            self._checkpoint.read(self._prefix + name, block, replicated=_is_array(self._world, target))


def restore(world: World, checkpoint: Checkpoint, state: dict[str, Any]) -> None:
    """Arrays and objects in place, and small values into `state`. Collective."""
    saved = Saved(world, checkpoint)
    plain = []
    for name, item in state.items():
        if hasattr(item, "checkpoint"):
            item.restore(saved.part(name))
        elif _is_array(world, item) and item.ndim and saved.shape(name)[0] != len(item):  # it grew, as a history does
            state[name] = saved[name] if isinstance(item, np.ndarray) else world.xp.asarray(saved[name])
        elif isinstance(item, Field | Shard) or _is_array(world, item):
            saved.fill(name, item)
        else:
            plain.append(name)
    added = [name for name in (*checkpoint.small, *checkpoint.arrays) if "/" not in name and name not in state]
    state.update({name: saved[name] for name in plain + added})
