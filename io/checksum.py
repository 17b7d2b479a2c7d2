"""A checksum of a global array that is the sum of its blocks' checksums, however it is divided.

The array is read as little-endian unsigned words of 4 bytes (or of its own size, if that is less), which
lengthens its last axis. Each word is multiplied by one odd weight for each axis, drawn from its index there, and
the products are added modulo 2^64. So any change to one word is found, and so is data in the wrong place.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcpar.io.hdf5 import Block, slabs

MODULUS = 2**64


def _weights(axis: int, first: int, count: int) -> NDArray[np.uint64]:
    mixed: Any = (np.arange(first, first + count, dtype=np.uint64) * 64 + (axis + 1)) * np.uint64(0x9E3779B97F4A7C15)
    weights: NDArray[np.uint64] = (mixed ^ (mixed >> 32)) * np.uint64(0xD6E8FEB86659FD93) | np.uint64(1)
    return weights


def of(block: Block) -> int:
    """One block's share."""
    dtype, total = block.values.dtype, 0
    word = np.dtype(f"<u{min(4, dtype.itemsize)}")
    for slab in slabs(block.values.shape, dtype.itemsize):
        sums: Any = np.ascontiguousarray(block.to_host(block.values[slab]), dtype.newbyteorder("<")).view(word)
        firsts = [start + part.start for start, part in zip(block.start, slab, strict=True)]
        firsts[-1] *= dtype.itemsize // word.itemsize
        for axis in reversed(range(sums.ndim)):
            sums = np.einsum("...k,k->...", sums, _weights(axis, firsts[axis], sums.shape[-1]))
        total += int(sums)
    return total % MODULUS
