"""Attention's loops on the CPU, for Numba: FlashAttention-2 (Dao, 2023), one batch row and key head at a time.

With S = scale Q K', P = exp(S - lse) and delta = rowsum(dO * O):

    O = P V        dS = P * (dO V' - delta)        dQ = scale dS K        dK = scale dS' Q        dV = P' dO

A tile of scores is stored with a query in each column. Then the softmax works down columns, with no sums across a
vector's lanes, and keys and values are only ever the products' first operand, which may lie anywhere.
A *band* of query tiles stays in the second-level cache while the keys stream past it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hpcpar.compiler.matmul import product
from hpcpar.compiler.vectors import exp, lanes, larger, load, prefetch_row, store
from hpcpar.core.arrays import Array
from hpcpar.device.attention.interface import FAR, Scoring

TILE = 64
MIN_POSITION, MAX_POSITION, MIN_DOCUMENT, MAX_DOCUMENT, PADDED, BOUNDS = range(6)
"""A tile's bounds: the ranges of its positions and documents, padding left out; and whether it has padding."""
_MASKED, _PARTIAL, _UNMASKED = range(3)
"""How much of a tile of scores the mask allows."""
_ROW_MAX, _ROW_SUM, _RESCALE, _LSE, _DELTA, _ZERO, STATISTICS = range(7)
"""The rows of a tile's statistics, which have a column for each query."""


class Scratch(NamedTuple):
    """One thread's memory. The arrays up to `dout` have a first axis over the band's tiles.

    `q` and `dout` have a query in each row.
    """

    token_info: Array
    bounds: Array
    statistics: Array
    q_columns: Array
    results: Array
    dout_columns: Array
    q: Array
    dout: Array
    k: Array
    v: Array
    scores: Array
    dscores: Array
    ones: Array


def _store_bounds(bounds: Array, t: int, token_info: Array, start: int, count: int) -> None:
    min_position = FAR
    max_position = -FAR
    min_document = np.iinfo(np.int64).max
    max_document = -1
    padded = 0
    for i in range(start, start + count):
        position = token_info[0, np.uint64(i)]
        document = token_info[1, np.uint64(i)]
        if document < 0:
            padded = 1
        else:
            min_position = min(min_position, position)
            max_position = max(max_position, position)
            min_document = min(min_document, document)
            max_document = max(max_document, document)
    bounds[t, MIN_POSITION] = min_position
    bounds[t, MAX_POSITION] = max_position
    bounds[t, PADDED] = padded
    bounds[t, MIN_DOCUMENT] = min_document
    bounds[t, MAX_DOCUMENT] = max_document


def bound_tiles(bounds: Array, token_info: Array) -> None:
    """The bounds of each tile of tokens, from their (positions, documents)."""
    for t in range(len(bounds)):
        _store_bounds(bounds, t, token_info, t * TILE, min(TILE, token_info.shape[1] - t * TILE))


def _tile_mask(scoring: Scoring, q: Array, t: int, k: Array, u: int) -> int:
    """How much the mask allows between query tile `t` and key tile `u`, by their bounds."""
    min_distance = q[t, MIN_POSITION] - k[u, MAX_POSITION]
    max_distance = q[t, MAX_POSITION] - k[u, MIN_POSITION]
    if (
        max_distance < scoring.min_distance
        or min_distance > scoring.max_distance
        or q[t, MAX_DOCUMENT] < k[u, MIN_DOCUMENT]
        or k[u, MAX_DOCUMENT] < q[t, MIN_DOCUMENT]
    ):
        return _MASKED
    one_document = (
        min(q[t, MIN_DOCUMENT], k[u, MIN_DOCUMENT]) == max(q[t, MAX_DOCUMENT], k[u, MAX_DOCUMENT])
        and q[t, PADDED] + k[u, PADDED] == 0
    )
    return (
        _UNMASKED
        if one_document and scoring.min_distance <= min_distance and max_distance <= scoring.max_distance
        else _PARTIAL
    )


def _apply_mask(
    scoring: Scoring, scores: Array, token_info: Array, rows: int, key_info: Array, start: int, keys: int
) -> None:
    for j in range(keys):
        position = key_info[0, start + j]
        document = key_info[1, start + j]
        for i in range(rows):
            distance = token_info[0, i] - position
            same_document = (token_info[1, i] == document) & (document >= 0)
            if not same_document & (scoring.min_distance <= distance) & (distance <= scoring.max_distance):
                scores[j, i] = -np.inf


def _load_token_info(by_tile: Array, bounds: Array, token_info: Array, group: int, first: int, last: int) -> int:
    """Store the token info and bounds of the band's rows. Returns the number of its tiles."""
    tiles = (last - first + TILE - 1) // TILE
    for t in range(tiles):
        rows = min(TILE, last - first - t * TILE)
        of_tile = by_tile[t]
        for i in range(rows):
            token = (first + t * TILE + i) // group
            of_tile[0, i] = token_info[0, token]
            of_tile[1, i] = token_info[1, token]
        _store_bounds(bounds, t, of_tile, 0, rows)
    return tiles


def _next_key_tile(scoring: Scoring, bounds: Array, tiles: int, key_bounds: Array, start: int, step: int) -> int:
    """The first tile of keys, from `start` on, that is not masked for the whole band; or -1."""
    for u in range(start, len(key_bounds), step):
        for t in range(tiles):
            if _tile_mask(scoring, bounds, t, key_bounds, u) != _MASKED:
                return u
    return -1


def _gather(target: Array, source: Array, factor: float, first: int, rows: int, documents: Array) -> None:
    """Copy rows of (group, tokens, dim). Padding becomes 0, as it may hold anything, and 0 times NaN is NaN."""
    for i in range(rows):
        row = source[(first + i) % len(source), (first + i) // len(source)]
        if documents[i] < 0:
            for d in range(len(row)):
                target[i, d] = 0
        else:
            for d in range(len(row)):
                target[i, d] = row[d] * factor


def _copy(copy: Array, source: Array, token_info: Array, start: int, count: int) -> None:
    """Copy a tile of keys or values, with zeros for padding."""
    for j in range(count):
        if token_info[1, start + j] < 0:
            for d in range(source.shape[1]):
                copy[j, d] = 0
        else:
            for d in range(source.shape[1]):
                copy[j, d] = source[np.uint64(start + j), d]


def _must_copy(k: Array, v: Array, key_bounds: Array, u: int, tiles: int) -> bool:
    """Rows that lie far apart compete for the same cache sets, which matters if they are read again."""
    scattered = k.strides[0] != k.shape[1] * k.itemsize or v.strides[0] != v.shape[1] * v.itemsize
    return bool(key_bounds[u, PADDED] > 0 or (tiles > 1 and scattered))


def _prefetch_tile(array: Array, tile: int, t: int, tiles: int) -> None:
    """Prefetch share `t` of `tiles` of a tile of keys."""
    for j in range(tile * TILE + TILE * t // tiles, tile * TILE + TILE * (t + 1) // tiles):
        prefetch_row(array, j)


def _softmax(scores: Array, keys: int, rows: int, statistics: Array) -> None:
    """Turn scores into weights relative to the running maximum, and store the factor that rescales earlier sums."""
    for i in range(0, rows, lanes(scores)):
        old_max = row_max = load(statistics, _ROW_MAX, i)
        for j in range(0, keys, 4):  # in fours, as a chain of comparisons would wait on itself
            a = larger(load(scores, j, i), load(scores, min(j + 1, keys - 1), i))
            b = larger(load(scores, min(j + 2, keys - 1), i), load(scores, min(j + 3, keys - 1), i))
            row_max = larger(larger(a, b), row_max)
        # The total's error would scale a whole row. It starts from 1, above any weight, so `error` is exact (Fast2Sum).
        rescale = exp(old_max - row_max)
        error = load(statistics, _ZERO, i)
        total = one = exp(error)
        for j in range(keys):
            weight = exp(load(scores, j, i) - row_max)
            store(scores, j, i, weight)
            new_total = total + weight
            error = error + (weight - (new_total - total))
            total = new_total
        total = (total - one) + error
        store(statistics, _ROW_MAX, i, row_max)
        store(statistics, _ROW_SUM, i, load(statistics, _ROW_SUM, i) * rescale + total)
        store(statistics, _RESCALE, i, rescale)


def forward(
    s: Scratch,
    scoring: Scoring,
    task: tuple[int, int, int, int],
    queries: tuple[Array, Array],
    keys: tuple[Array, Array, Array, Array],
    state: tuple[Array, Array, Array],
) -> None:
    """Add to the state of rows `first` to `last` their attention to every `splits`-th tile of keys, from `split`."""
    first, last, split, splits = task
    token_info, q = queries
    key_info, key_bounds, k, v = keys
    values, row_max, row_sum = state
    group = len(q)
    dim = k.shape[1]
    value_dim = v.shape[1]
    width = lanes(q)
    tiles = _load_token_info(s.token_info, s.bounds, token_info, group, first, last)
    u = _next_key_tile(scoring, s.bounds, tiles, key_bounds, split, splits)
    if u < 0:
        return
    for t in range(tiles):
        row = first + t * TILE
        rows = min(TILE, last - first - t * TILE)
        _gather(s.q_columns[t].T, q, q.dtype.type(scoring.scale), row, rows, s.token_info[t, 1])
        for i in range(rows):
            s.statistics[t, _ROW_MAX, i] = row_max[(row + i) % group, (row + i) // group]
            s.statistics[t, _ROW_SUM, i] = 0
        for d in range(value_dim):
            for i in range(TILE):
                s.results[t, d, i] = 0
    while u >= 0:
        start = u * TILE
        count = min(TILE, len(k) - u * TILE)
        k_tile = k[start:]
        v_tile = v[start:]
        if _must_copy(k, v, key_bounds, u, tiles):
            _copy(s.k, k, key_info, start, count)
            _copy(s.v, v, key_info, start, count)
            k_tile = s.k
            v_tile = s.v
        next_tile = _next_key_tile(scoring, s.bounds, tiles, key_bounds, u + splits, splits)
        for t in range(tiles):
            tile_mask = _tile_mask(scoring, s.bounds, t, key_bounds, u)
            if tile_mask == _MASKED:
                continue
            rows = min(TILE, last - first - t * TILE)
            columns = -(-rows // width) * width
            _prefetch_tile(k, next_tile, t, tiles)
            product(s.scores, k_tile, s.q_columns[t], None, (count, columns, dim))
            if tile_mask == _PARTIAL:
                _apply_mask(scoring, s.scores, s.token_info[t], rows, key_info, start, count)
            _softmax(s.scores, count, rows, s.statistics[t])
            _prefetch_tile(v, next_tile, t, tiles)
            product(s.results[t], v_tile.T, s.scores, s.statistics[t, _RESCALE], (value_dim, columns, count))
        u = next_tile
    for r in range(last - first):
        t = r // TILE
        i = r % TILE
        head = (first + r) % group
        token = (first + r) // group
        rescale = np.exp(row_max[head, token] - s.statistics[t, _ROW_MAX, i])
        row_max[head, token] = s.statistics[t, _ROW_MAX, i]
        row_sum[head, token] = row_sum[head, token] * rescale + s.statistics[t, _ROW_SUM, i]
        target = values[head, token]
        source = s.results[t, :, i]
        for d in range(value_dim):
            target[d] = target[d] * rescale + source[d]


def backward(
    s: Scratch,
    scoring: Scoring,
    task: tuple[int, int, int, int],
    queries: tuple[Array, Array, Array, Array, Array],
    keys: tuple[Array, Array, Array, Array],
    gradients: tuple[Array, Array, Array],
) -> None:
    """Add the gradients from the same pairs as `forward`'s."""
    first, last, split, splits = task
    token_info, q, dout, lse, delta = queries
    key_info, key_bounds, k, v = keys
    dq, dk, dv = gradients
    group = len(q)
    dim = k.shape[1]
    value_dim = v.shape[1]
    width = lanes(q)
    scale = q.dtype.type(scoring.scale)
    tiles = _load_token_info(s.token_info, s.bounds, token_info, group, first, last)
    u = _next_key_tile(scoring, s.bounds, tiles, key_bounds, split, splits)
    if u < 0:
        return
    for t in range(tiles):
        row = first + t * TILE
        rows = min(TILE, last - first - t * TILE)
        _gather(s.q[t], q, scale, row, rows, s.token_info[t, 1])
        _gather(s.dout[t], dout, s.ones[0], row, rows, s.token_info[t, 1])
        for i in range(rows):
            head = (row + i) % group
            token = (row + i) // group
            fully_masked = lse[head, token] == -np.inf
            s.statistics[t, _LSE, i] = 0 if fully_masked else lse[head, token]
            s.statistics[t, _DELTA, i] = 0 if fully_masked else delta[head, token]
        for d in range(dim):
            for i in range(TILE):
                s.q_columns[t, d, i] = s.q[t, i, d]
                s.results[t, d, i] = 0
        for d in range(value_dim):
            for i in range(TILE):
                s.dout_columns[t, d, i] = s.dout[t, i, d]
    while u >= 0:
        start = u * TILE
        count = min(TILE, len(k) - u * TILE)
        k_tile = k[start:]
        v_tile = v[start:]
        if _must_copy(k, v, key_bounds, u, tiles):
            _copy(s.k, k, key_info, start, count)
            _copy(s.v, v, key_info, start, count)
            k_tile = s.k
            v_tile = s.v
        next_tile = _next_key_tile(scoring, s.bounds, tiles, key_bounds, u + splits, splits)
        for t in range(tiles):
            tile_mask = _tile_mask(scoring, s.bounds, t, key_bounds, u)
            if tile_mask == _MASKED:
                continue
            rows = min(TILE, last - first - t * TILE)
            columns = -(-rows // width) * width
            statistics = s.statistics[t]
            _prefetch_tile(k, next_tile, t, tiles)
            product(s.scores, k_tile, s.q_columns[t], None, (count, columns, dim))
            if tile_mask == _PARTIAL:
                _apply_mask(scoring, s.scores, s.token_info[t], rows, key_info, start, count)
            for j in range(count):
                for i in range(0, rows, width):
                    store(s.scores, j, i, exp(load(s.scores, j, i) - load(statistics, _LSE, i)))
            _prefetch_tile(dv, next_tile, t, tiles)
            product(dv[start:], s.scores, s.dout[t], s.ones, (count, value_dim, rows))
            _prefetch_tile(v, next_tile, t, tiles)
            product(s.dscores, v_tile, s.dout_columns[t], None, (count, columns, value_dim))
            for j in range(count):
                for i in range(0, rows, width):
                    store(s.dscores, j, i, load(s.scores, j, i) * (load(s.dscores, j, i) - load(statistics, _DELTA, i)))
            _prefetch_tile(dk, next_tile, t, tiles)
            product(s.results[t], k_tile.T, s.dscores, s.ones, (dim, columns, count))
            product(dk[start:], s.dscores, s.q[t], s.ones, (count, dim, rows))
        u = next_tile
    for r in range(last - first):
        target = dq[(first + r) % group, (first + r) // group]
        source = s.results[r // TILE, :, r % TILE]
        for d in range(dim):
            target[d] += scale * source[d]
