"""The CPU as a device."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hpcpar.compiler import backend
from hpcpar.compiler.host import compile_cached
from hpcpar.compiler.kernel import Kernel
from hpcpar.compiler.variant import TILE_HEIGHT, TILE_WIDTH, Ring, Stage, Variant
from hpcpar.core import clock
from hpcpar.core.arrays import Array, IndexBox
from hpcpar.device import limbs, regions
from hpcpar.device.base import Device
from hpcpar.device.regions import Region

_PAGE = 4096
_CELLS_PER_THREAD = 1 << 13
"""Less work than this does not pay for waking a thread."""
_RUNS_PER_THREAD = 16
"""Items differ in cost, so threads take runs of them in turns."""


def _cut(box: IndexBox, axis: int, parts: int) -> list[IndexBox]:
    lo, hi = box[axis]
    edges = sorted({lo + (hi - lo) * part // parts for part in range(parts + 1)})
    return [(*box[:axis], span, *box[axis + 1 :]) for span in itertools.pairwise(edges)]


@functools.lru_cache(maxsize=256)
def _runs(count: int, threads: int) -> list[NDArray[np.int64]]:
    """Each thread's runs of `range(count)`."""
    runs = _cut(((0, count),), 0, _RUNS_PER_THREAD * threads if threads > 1 else 1)
    return [np.array(runs[thread::threads], np.int64) for thread in range(threads)]


class Cpu(Device):
    """NumPy arrays, and kernels on `threads` threads."""

    name = "cpu"
    xp = np

    def __init__(self, threads: int = 1, memory: int = 0) -> None:
        self.threads = threads
        self.memory = memory
        self._lines = itertools.cycle(range(0, 7 * 64 * 64, 7 * 64))

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike, lead: int = 0) -> Array:
        # Large arrays would all begin at the same place in a page, and so compete for the same cache sets.
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = np.zeros(size + _PAGE, np.uint8)
        start = (next(self._lines) - self.address(memory) - lead * np.dtype(dtype).itemsize) % _PAGE
        return memory[start : start + size].view(dtype).reshape(shape)

    def describe(self) -> str:
        return "none"

    def to_host(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def synchronize(self) -> None:
        pass

    def tile(self, boxes: Sequence[IndexBox]) -> list[NDArray[np.int64]]:
        cells = sum(math.prod(hi - lo for lo, hi in box) for box in boxes)
        shares: list[list[IndexBox]] = [[] for _ in range(self._threads_for(cells))]
        for box in boxes:
            sizes = [hi - lo for lo, hi in box]
            axis = next((a for a, n in enumerate(sizes) if n >= 4 * len(shares)), sizes.index(max(sizes)))
            for share, part in zip(shares, _cut(box, axis, len(shares)), strict=False):
                tiles = [part]
                for across, most in zip(range(len(box) - 1, 0, -1), (TILE_WIDTH, TILE_HEIGHT), strict=False):
                    count = -((part[across][0] - part[across][1]) // most)
                    tiles = [piece for tile in tiles for piece in _cut(tile, across, count)]
                share += tiles
        return [np.array(share, np.int64) for share in shares if share]

    def tile_items(self, count: int, cost: float) -> list[NDArray[np.int64]]:
        return _runs(count, min(self._threads_for(int(count * cost)), count))

    def _threads_for(self, cells: int) -> int:
        """Threads are woken one after the other, so twice as many need four times the work."""
        return max(1, min(self.threads, math.isqrt(cells // _CELLS_PER_THREAD)))

    def _in_parallel(self, function: Callable[..., Any], shares: Sequence[Any], *args: Any) -> list[Any]:
        """`function(share, *args)` for each share, on a thread of its own. Exceptions come through."""
        others = [self._pool.submit(function, share, *args) for share in shares[1:]]
        try:
            return [function(shares[0], *args), *(other.result() for other in others)]
        except BaseException:
            futures.wait(others)
            raise

    def bind(self, kernel: Kernel, variant: Variant, args: Sequence[Any]) -> Callable[[Any], None]:
        if (compiled := kernel.compiled.get(variant)) is None:
            with clock.span("compile", "translate"):
                compiled = kernel.compiled[variant] = backend.loops().compile_kernel(kernel, variant)
        return functools.partial(self._launch, compiled, args)

    @functools.cached_property
    def can_fuse(self) -> bool:
        """Whether `bind_fused` works."""
        with clock.span("compile", "translate"):
            return bool(backend.loops().CAN_FUSE)

    def bind_fused(
        self, stages: tuple[Stage, ...], rings: tuple[Ring, ...], variant: Variant, args: Sequence[Any]
    ) -> Callable[[Any], None]:
        """As `bind`, for kernels that share one sweep; `args` are all of theirs that are no rings."""
        known = stages[-1].kernel.compiled
        if (compiled := known.get((variant, stages, rings))) is None:
            with clock.span("compile", "translate"):
                compiled = known[variant, stages, rings] = backend.loops().compile_fused(stages, rings, variant)
        return functools.partial(self._launch, compiled, args)

    def _launch(self, compiled: Any, args: Sequence[Any], shares: Sequence[Any]) -> None:
        if len(shares) == 1:
            compiled(shares[0], *args)
        else:
            self._in_parallel(compiled, shares, *args)

    def mover(self, pairs: Sequence[tuple[Region, Region]], *, add: bool = False) -> Callable[[Array, Array], None]:
        move = compile_cached(regions.move)
        table = regions.table(pairs)
        return lambda target, source: move(target.ravel(), source.ravel(), table, add)

    def total(self, a: Array, region_a: Region, b: Array | None, region_b: Region) -> NDArray[np.int64]:
        add = compile_cached(limbs.total_of_floats if a.dtype.kind == "f" else limbs.total_of_integers)
        pair = regions.table([(region_a, region_b)])[0]
        axis = int(np.argmax(pair[regions.SHAPE : regions.SHAPE + regions.AXES] > 1))
        threads = self._threads_for(region_a.size // 4)

        def share(box: IndexBox) -> NDArray[np.int64]:
            ((lo, hi),) = box
            part = pair.copy()
            total = np.zeros(limbs.LENGTH, np.int64)
            part[regions.SHAPE + axis] = hi - lo
            part[regions.A] += lo * pair[regions.A_STRIDES + axis]
            part[regions.B] += lo * pair[regions.B_STRIDES + axis]
            add(total, a, a[:0] if b is None else b, part)
            return total

        shares = _cut(((0, int(pair[regions.SHAPE + axis])),), 0, threads)
        return np.asarray(sum(self._in_parallel(share, shares)))

    def extreme(self, array: Array, box: IndexBox, *, largest: bool) -> Any:
        values = array[(..., *(slice(*span) for span in box))]
        return (values.max() if largest else values.min()).item()

    @functools.cached_property
    def _pool(self) -> futures.ThreadPoolExecutor:
        return futures.ThreadPoolExecutor(self.threads)
