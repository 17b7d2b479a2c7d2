"""What the rest of the library needs from a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

if TYPE_CHECKING:
    from hpcpar.device.kernel import Kernel
    from hpcpar.device.regions import Region

Array: TypeAlias = Any
"""A NumPy or a CuPy array."""

Box: TypeAlias = tuple[tuple[int, int], ...]
"""A half-open range of indices along each axis."""


class Variant(NamedTuple):
    """The choices, beside the types of its arguments, that a kernel is compiled for."""

    ndim: int
    margin: int = 0
    """No index that the kernel is given is smaller, so `u[i - margin]` needs no check for wrapping."""
    single: bool = False
    """Whether all real arithmetic is done in float32."""
    checked: bool = False
    """Whether every index is checked."""
    fma: bool = False
    """Whether a product that is written into a sum is rounded with it, once."""


class Stage(NamedTuple):
    """One of several kernels that are fused."""

    kernel: Kernel
    rings: tuple[int | None, ...]
    """For each argument, the number of the `Ring` that it is, or None."""
    low: int
    """The kernel also runs on so many cells below, and `high` above, the tile."""
    high: int


class Ring(NamedTuple):
    """Scratch values of fused kernels, kept for the last few rows of a tile."""

    dtype: str
    components: int
    rows: int
    """A power of two; in 3D they are planes."""
    ndim: int


TILE_HEIGHT, TILE_WIDTH = 64, 512
"""The most cells of a CPU's tile along the later axes, so that a stencil's rows or planes stay in the cache."""
MOST_GROWTH = 16
RING_WIDTH = TILE_WIDTH + MOST_GROWTH + 8
"""An odd number of cache lines, in float64, so that a ring's rows do not compete for cache sets."""


class Device(ABC):
    """Where a rank keeps its arrays and runs its kernels."""

    name: str
    """`"cpu"` or `"gpu"`."""
    xp: Any
    """NumPy or CuPy."""
    threads: int = 1
    memory: int
    """The bytes that this rank can count on."""

    @abstractmethod
    def describe(self) -> str:
        """The hardware, for people."""

    @abstractmethod
    def to_host(self, array: Array) -> NDArray[Any]:
        """The array in host memory, copied only if it is elsewhere."""

    @abstractmethod
    def address(self, array: Array) -> int:
        """Where the array's first element lies."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work that has been started."""

    @abstractmethod
    def tile(self, boxes: Sequence[Box]) -> Any:
        """Cut boxes of cells into units of work, once, for many launches."""

    def tile_items(self, count: int, cost: float) -> Any:
        """As `tile`, for `range(count)`, where an item is about `cost` times the work of a stencil's cell."""
        return self.tile([((0, count),)])

    @abstractmethod
    def bind(self, kernel: Kernel, variant: Variant, args: Sequence[Any]) -> Callable[[Any], None]:
        """A function that runs the kernel with these arguments over what `tile` returned."""

    @abstractmethod
    def mover(self, pairs: Sequence[tuple[Region, Region]], *, add: bool = False) -> Callable[[Array, Array], None]:
        """A function of (target, source) that copies, or adds in order, each (target, source) pair of regions."""

    @abstractmethod
    def total(self, a: Array, region_a: Region, b: Array | None, region_b: Region) -> NDArray[np.int64]:
        """The limbs of the exact sum of a region of a flat real array, or of its products with another."""

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike, lead: int = 0) -> Array:
        """A new array in C order. On a CPU, a cache line begins after its first `lead` elements."""
        return self.xp.zeros(shape, dtype)
