"""Distribute bands of query tiles over the CPU's threads."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from hpcpar.compiler import backend
from hpcpar.compiler.vectors import BYTES
from hpcpar.core import clock
from hpcpar.core.arrays import Array
from hpcpar.device.attention import decoding, tiles
from hpcpar.device.attention.interface import Scoring, SoftmaxState
from hpcpar.device.attention.tiles import TILE, Scratch

_BAND_BYTES = 5 << 17
"""What a band keeps in the second-level cache."""
_PAIRS_PER_THREAD = 1 << 16
"""Fewer pairs of a query and a key than this are not worth waking a thread."""

_FORWARD, _BACKWARD, _BOUND_TILES, _DECODE = backend.loops().compile_together(
    tiles.forward, tiles.backward, tiles.bound_tiles, decoding.decode
)
_versions: dict[Any, Any] = {}


def _any_layout_type(value: Any, writable: bool) -> Any:
    """The type of an argument, without the layouts of its arrays."""
    if isinstance(value, np.ndarray):
        return numba.typeof(value).copy(layout="A", readonly=not writable)
    return numba.types.Tuple([_any_layout_type(member, writable) for member in value])


def _compiled(function: Any, s: Any, scoring: Scoring, task: Any, queries: Any, keys: Any, results: Any) -> Any:
    """The function for such arguments. It is compiled once for each precision, whatever the arrays' strides."""
    if (key := (function, s[-1].dtype)) not in _versions:
        arrays = _any_layout_type(queries, False), _any_layout_type(keys, False), _any_layout_type(results, True)
        with clock.span("compile", "compile"):
            _versions[key] = function.compile((*map(numba.typeof, (s, scoring, task)), *arrays))
    return _versions[key]


@functools.cache
@clock.span("compile", "compile")
def _bound_tiles() -> Any:
    return _BOUND_TILES.compile((numba.int64[:, ::1], _any_layout_type(np.zeros((2, 2), int), False)))


@functools.lru_cache(maxsize=1024)
def _scratch(device: Any, thread: int, dtype: np.dtype[Any], dim: int, value_dim: int, backward: bool) -> Scratch:
    """Columns beyond a tile's last query keep what was there before; no result is read from them."""
    widest = max(dim, value_dim)
    band = max(1, _BAND_BYTES // (TILE * widest * dtype.itemsize * (5 if backward else 2)))
    padded = -(-widest * dtype.itemsize // BYTES) * BYTES // dtype.itemsize
    shapes = [
        (band, tiles.STATISTICS, TILE),
        *[(band, widest, TILE)] * 2,
        (band * backward, widest, TILE),
        *[(band * backward, TILE, padded)] * 2,
        *[(TILE, widest)] * 2,
        *[(TILE, TILE)] * 2,
        (max(TILE, padded),),
    ]
    token_info = np.zeros((band, 2, TILE), np.int64)
    bounds = np.zeros((band, tiles.BOUNDS), np.int64)
    scratch = Scratch(token_info, bounds, *(device.zeros(shape, dtype) for shape in shapes))
    scratch.ones[:] = 1
    return scratch


@functools.lru_cache(maxsize=1024)
def _decoding_scratch(device: Any, thread: int, dtype: np.dtype[Any], dim: int, value_dim: int) -> tuple[Array, ...]:
    """The queries, the scores, the results and the statistics."""
    rows = decoding.MOST_ROWS
    shapes = (rows, dim), (rows, decoding.KEYS + BYTES), (rows, value_dim), (decoding.STATISTICS, max(value_dim, BYTES))
    scratch = tuple(device.zeros(shape, dtype) for shape in shapes)
    scratch[-1][decoding.ONES] = 1
    return scratch


class OnCpu:
    """The CPU's `Kernels`."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def _threads(self, q: Array, k: Array) -> int:
        pairs = q.shape[0] * k.shape[1] * max(q.shape[1] // k.shape[1] * q.shape[2], 16) * k.shape[2]
        return int(max(1, min(self._device.threads, pairs // _PAIRS_PER_THREAD)))

    def num_splits(self, q: Array, k: Array) -> int:
        threads = self._threads(q, k)
        heads = q.shape[0] * k.shape[1]
        few_rows = q.shape[1] // k.shape[1] * q.shape[2] <= TILE
        return threads // int(np.gcd(threads, heads)) if few_rows and heads < 4 * threads else 1

    def decode(self, scoring: Scoring, queries: tuple[Array, ...], keys: tuple[Array, ...]) -> Any:
        q = queries[1]
        _, k, v = keys
        batch, heads, tokens, dim = q.shape
        value_dim = v.shape[3]
        lanes = BYTES // q.itemsize
        has_few_rows = heads // k.shape[1] * tokens <= min(lanes, decoding.MOST_ROWS)
        if not has_few_rows or dim % lanes or value_dim % lanes or not k.strides[3] == v.strides[3] == q.itemsize:
            return None
        threads = self._threads(q, k) if self._device.threads > 1 else 1
        shape = self.num_splits(q, k) if threads > 1 else 1, batch, heads, tokens
        out, lse = outputs = np.empty((*shape, value_dim), q.dtype), np.empty(shape)
        scratch = _decoding_scratch(self._device, 0, q.dtype, dim, value_dim)
        compiled = _compiled(_DECODE, scratch, scoring, (0, threads), queries, keys, outputs)
        if threads == 1:
            compiled(scratch, scoring, (0, 1), queries, keys, outputs)
        else:
            scratches = [_decoding_scratch(self._device, n, q.dtype, dim, value_dim) for n in range(threads)]
            self._device._in_parallel(
                lambda n: compiled(scratches[n], scoring, (n, threads), queries, keys, outputs), range(threads)
            )
        return (out[0], lse[0]) if len(out) == 1 else _merge_stacked(out, lse)

    def forward(
        self, scoring: Scoring, queries: tuple[Array, ...], keys: tuple[Array, ...], state: SoftmaxState
    ) -> None:
        token_info, q = queries
        _, k, v = keys
        splits = len(state.weighted_sum)
        group = q.shape[1] // k.shape[1]
        key_side = _key_sides(keys)
        threads = self._threads(q, k)
        scratches = [_scratch(self._device, n, q.dtype, k.shape[3], v.shape[3], False) for n in range(threads)]
        bands = _bands(group * q.shape[2], len(scratches[0].bounds), -(-2 * threads // (len(key_side) * splits)))
        jobs = []
        for (b, h), band, split in itertools.product(key_side, bands, range(splits)):
            heads = b, slice(h * group, (h + 1) * group)
            results = tuple(array[split, *heads] for array in state)
            jobs.append([((*band, split, splits), (_row(token_info, b), q[heads]), key_side[b, h], results)])
        self._run(_FORWARD, scoring, scratches, jobs)

    def finish(self, q: Array, state: SoftmaxState) -> tuple[Array, Array]:
        values, row_max, row_sum = state
        values /= np.maximum(row_sum, 1)[..., None]  # the maximum's weight is 1, so less means a fully masked row
        with np.errstate(divide="ignore"):
            lse = row_max.astype(np.float64) + np.log(row_sum.astype(np.float64))
        return (values[0], lse[0]) if len(lse) == 1 else _merge_stacked(values, lse)

    def delta(self, q: Array, dout: Array, out: Array) -> Array:
        return np.einsum("...d,...d", dout, out, dtype=np.float64).astype(q.dtype)  # without an array of the products

    def backward(
        self, scoring: Scoring, queries: tuple[Array, ...], keys: tuple[Array, ...], dq: Array, dk: Array, dv: Array
    ) -> None:
        """Threads that share a head work in phases: each has its own bands, and in each phase other key tiles."""
        token_info, *by_query = queries
        _, k, v = keys
        group = dq.shape[1] // k.shape[1]
        key_side = _key_sides(keys)
        threads = self._threads(dq, k)
        scratches = [_scratch(self._device, n, dq.dtype, k.shape[3], v.shape[3], True) for n in range(threads)]
        phases = threads // int(np.gcd(threads, len(key_side))) if len(key_side) < 4 * threads else 1
        bands = _bands(group * dq.shape[2], len(scratches[0].bounds), phases)
        for phase in range(phases):
            jobs = []
            for (b, h), worker in itertools.product(key_side, range(min(phases, len(bands)))):
                heads = b, slice(h * group, (h + 1) * group)
                query_side = _row(token_info, b), *(array[heads] for array in by_query)
                arrays = query_side, key_side[b, h], (dq[heads], dk[b, h], dv[b, h])
                jobs.append([((*band, (worker + phase) % phases, phases), *arrays) for band in bands[worker::phases]])
            self._run(_BACKWARD, scoring, scratches, jobs)

    def _run(self, function: Any, scoring: Scoring, scratches: Sequence[Scratch], jobs: list[list[Any]]) -> None:
        """Each thread takes the next job, and makes its calls in order."""
        compiled = _compiled(function, scratches[0], scoring, *jobs[0][0])
        pending = iter(jobs)

        def work(scratch: Scratch) -> None:
            for job in pending:
                for args in job:
                    compiled(scratch, scoring, *args)

        with clock.span("compute", "attention"):
            self._device._in_parallel(work, scratches)


def _merge_stacked(outs: Array, lses: Array) -> tuple[Array, Array]:
    """`hpcpar.attention.merge` along a first axis."""
    max_lse = np.maximum(lses.max(axis=0), np.finfo(lses.dtype).min)
    weights = np.exp(lses - max_lse)
    total = weights.sum(axis=0)
    outs *= (weights / np.maximum(total, 1)).astype(outs.dtype)[..., None]
    with np.errstate(divide="ignore"):
        return outs.sum(axis=0), max_lse + np.log(total)


def _row(token_info: Array, b: int) -> Array:
    """The positions and the documents of one row of the batch."""
    return token_info[: b + 2 : b + 1]


def _key_sides(keys: tuple[Array, ...]) -> dict[tuple[int, int], tuple[Array, ...]]:
    token_info, k, v = keys
    bounds = np.empty((len(k), -(-k.shape[2] // TILE), tiles.BOUNDS), np.int64)
    for b in range(len(k)):
        _bound_tiles()(bounds[b], _row(token_info, b))
    return {(b, h): (_row(token_info, b), bounds[b], k[b, h], v[b, h]) for b, h in np.ndindex(k.shape[:2])}


def _bands(rows: int, most_tiles: int, wanted: int) -> list[tuple[int, int]]:
    """At least `wanted` ranges of rows, if there are tiles enough; the last first, as a causal mask leaves it most."""
    size = TILE * max(1, min(most_tiles, -(-rows // TILE) // wanted))
    return [(first, min(first + size, rows)) for first in reversed(range(0, rows, size))]
