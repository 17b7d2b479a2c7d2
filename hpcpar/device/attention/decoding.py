"""Attention of a few queries on the CPU, as in decoding, for Numba.

The queries are too few to fill a vector, so vectors lie along dim for the scores, and along the keys for the softmax.
One call covers many heads, since with a short cache the cost of a call is that of the work.
"""

from __future__ import annotations

import numpy as np

from hpcpar.compiler.matmul import product
from hpcpar.compiler.vectors import exp, lanes, larger, load, prefetch_row, store, store_dots, sum_of_lanes
from hpcpar.core.arrays import Array
from hpcpar.device.attention.interface import Scoring

MOST_ROWS = 16
"""Of the queries that share a key head."""
KEYS = 128
"""In a tile."""
_CACHED = 1 << 19
"""So many elements of keys are likely to be in a cache, where prefetching only costs time."""
ROW_MAX, ROW_SUM, BROADCAST, ONES, STATISTICS = range(5)
"""The rows of the statistics."""


def _is_allowed(scoring: Scoring, distance: int, document: int, key_document: int) -> bool:
    is_near = (scoring.min_distance <= distance) & (distance <= scoring.max_distance)
    return bool(is_near & (document == key_document) & (document >= 0))


def _count_allowed(scoring: Scoring, token_info: Array, key_info: Array, b: int, start: int, count: int) -> int:
    positions = key_info[0, start:]
    documents = key_info[1 + b, start:]
    allowed = 0
    for token in range(token_info.shape[1]):
        for j in range(count):
            allowed += _is_allowed(scoring, token_info[0, token] - positions[j], token_info[1 + b, token], documents[j])
    return allowed


def _scores(scores: Array, q: Array, rows: int, k: Array, v: Array, count: int, prefetches: bool) -> None:
    """What it prefetches is this tile's values, and the next keys."""
    for first in range(0, count, lanes(k)):
        for j in range(first, first + lanes(k) * prefetches):
            prefetch_row(k, j + 32)
            prefetch_row(v, j)
        for i in range(rows):
            store_dots(scores, i, first, q, k, k.shape[1])


def _softmax(scores: Array, i: int, count: int, statistics: Array, results: Array) -> None:
    """Turn row `i` into weights relative to its running maximum, and rescale its earlier sums."""
    width = lanes(scores)
    for j in range(count, count + width):
        scores[i, j] = -np.inf
    largest = load(scores, i, 0)
    for j in range(width, count, width):
        largest = larger(load(scores, i, j), largest)
    store(statistics, BROADCAST, 0, largest)
    row_max = statistics[ROW_MAX, i]
    for lane in range(width):
        row_max = max(row_max, statistics[BROADCAST, lane])
    for lane in range(width):
        statistics[BROADCAST, lane] = row_max
    largest = load(statistics, BROADCAST, 0)
    total = largest - largest
    for j in range(0, count, width):
        weights = exp(load(scores, i, j) - largest)
        store(scores, i, j, weights)
        total = total + weights
    rescale = np.exp(statistics[ROW_MAX, i] - row_max)
    statistics[ROW_MAX, i] = row_max
    statistics[ROW_SUM, i] = statistics[ROW_SUM, i] * rescale + sum_of_lanes(total)
    for d in range(results.shape[1]):
        results[i, d] *= rescale


def _add_unpadded(results: Array, weights: Array, rows: int, v: Array, documents: Array, ones: Array) -> None:
    """Add the weighted values. Padding is left out, as it may hold anything, and 0 times NaN is NaN."""
    start = 0
    for stop in range(len(documents) + 1):
        if stop == len(documents) or documents[np.uint64(stop)] < 0:
            if start < stop:
                product(results, weights[:, start:], v[start:], ones, (rows, v.shape[1], stop - start))
            start = stop + 1


def decode(
    scratch: tuple[Array, Array, Array, Array],
    scoring: Scoring,
    task: tuple[int, int],
    queries: tuple[Array, Array],
    keys: tuple[Array, Array, Array],
    outputs: tuple[Array, Array],
) -> None:
    """Fill the (out, lse) of every `threads`-th job from `thread`. A job is a batch row, a key head and a split.

    The outputs have a first axis over the splits, each of which takes every `splits`-th tile of keys.
    """
    q_rows, scores, results, statistics = scratch
    thread, threads = task
    token_info, q = queries
    key_info, k, v = keys
    out, lse = outputs
    splits = len(out)
    group = q.shape[1] // k.shape[1]
    rows = group * q.shape[2]
    scale = q.dtype.type(scoring.scale)
    for job in range(thread, splits * len(k) * k.shape[1], threads):
        b, h = divmod(job // splits, k.shape[1])
        split = job % splits
        for i in range(rows):
            statistics[ROW_MAX, i] = np.finfo(statistics.dtype).min
            statistics[ROW_SUM, i] = 0
            for d in range(q.shape[3]):
                q_rows[i, d] = q[b, h * group + i % group, i // group, d] * scale
            for d in range(v.shape[3]):
                results[i, d] = 0
        for start in range(split * KEYS, k.shape[2], splits * KEYS):
            count = min(KEYS, k.shape[2] - start)
            allowed = _count_allowed(scoring, token_info, key_info, b, start, count)
            if allowed == 0:
                continue
            _scores(scores, q_rows, rows, k[b, h, start:], v[b, h, start:], count, k.size > _CACHED)
            is_masked = allowed < count * q.shape[2]
            documents = key_info[1 + b, start : start + count]
            for i in range(rows):
                for j in range(count * is_masked):
                    distance = token_info[0, i // group] - key_info[0, start + j]
                    if not _is_allowed(scoring, distance, token_info[1 + b, i // group], documents[j]):
                        scores[i, j] = -np.inf
                _softmax(scores, i, count, statistics, results)
            if is_masked:
                _add_unpadded(results, scores, rows, v[b, h, start:], documents, statistics[ONES])
            else:
                product(results, scores, v[b, h, start:], statistics[ONES], (rows, v.shape[3], count))
        for i in range(rows):
            place = split, b, h * group + i % group, i // group
            total = statistics[ROW_SUM, i]
            lse[place] = np.float64(statistics[ROW_MAX, i]) + np.log(np.float64(total))
            for d in range(v.shape[3]):
                out[(*place, d)] = results[i, d] / total if total != 0 else 0
